"""A case: the few numbers from which a problem's tensors are rebuilt, bit for bit, anywhere."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

from moecheck.core.errors import InputError

FORMAT_VERSION = 1
MAX_SLOTS = 32
MAX_RANK = 256
MXFP4_BLOCK = 32
FP8_BLOCK = 128
MAX_EXACT_TOP_K = 10

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
FP8_FORMATS = ("fp8-tensor", "fp8-channel", "fp8-block")
WEIGHT_FORMATS = ("plain", "mxfp4", *FP8_FORMATS)
INDEX_LAYOUTS = ("int32", "int64", "strided")
_PLAIN_ONLY_VALUES = ("constant", "positive", "cancelling")
VALUES = ("unit", "outliers", "loud_token", "faint", *_PLAIN_ONLY_VALUES, "exact")
ACTIVATIONS = ("silu", "gelu", "swiglu_oai")

_RANGES = {
    "tokens": (0, 2**24),
    "hidden": (1, 2**17),
    "intermediate": (1, 2**17),
    "experts": (1, 2**16),
    "top_k": (1, 64),
    "tp_size": (1, 1024),
    "seed": (0, 2**63 - 1),
}
_CHOICES: dict[str, Collection[str]] = {
    "dtype": DTYPES,
    "weight_format": WEIGHT_FORMATS,
    "activation": ACTIVATIONS,
    "assignment": ("mixed", "single"),
    "routing": ("uniform", "skewed"),
    "values": VALUES,
    "indices": INDEX_LAYOUTS,
}


@dataclass(frozen=True)
class Source:
    """One layer of a real checkpoint, and the text whose activations it is given (None: generated ones)."""

    model: str
    layer: int
    prompt: str | None = None

    def __post_init__(self) -> None:
        _require_int("source.layer", self.layer, 0, 2**16)
        if not isinstance(self.model, str) or not isinstance(self.prompt, str | None):
            raise InputError("source.model and source.prompt must be text")


@dataclass(frozen=True)
class Case:
    """The recipe for one `Problem`. docs/cases.md describes each field."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: str = "bfloat16"
    weight_format: str = "plain"
    activation: str = "silu"
    bias: bool = False
    ranks: tuple[int, ...] = ()
    disabled: tuple[int, ...] = ()
    assignment: str = "mixed"
    routing: str = "uniform"
    values: str = "unit"
    local_experts: tuple[int, ...] | None = None
    tp_size: int = 1
    tp_rank: int = 0
    seed: int = 0
    source: Source | None = None
    fp8_activations: bool = False
    indices: str = "int32"
    relations: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            _require_int(name, getattr(self, name), low, high)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r:.60}")
        for name in ("bias", "fp8_activations", "relations"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false; got {getattr(self, name)!r:.60}")
        if not isinstance(self.source, Source | None):
            raise InputError("source must be an object with model, layer and prompt")
        _require_int("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        self._freeze_list("ranks", 1, MAX_RANK, distinct=False)
        self._freeze_list("disabled", 0, self.slots - 1, distinct=True)
        if self.local_experts is not None:
            self._freeze_list("local_experts", 0, self.experts - 1, distinct=True)
        self._check_sizes_agree()
        self._check_kinds_agree()

    def _freeze_list(self, name: str, low: int, high: int, distinct: bool) -> None:
        values = getattr(self, name)
        if not isinstance(values, list | tuple | range):
            raise InputError(f"{name} must be a list of integers; got {values!r:.60}")
        for value in values:
            _require_int(f"each of {name}", value, low, high)
        if distinct and len(set(values)) < len(values):
            raise InputError(f"{name} lists a value twice")
        object.__setattr__(self, name, tuple(values))

    def _check_sizes_agree(self) -> None:
        if self.slots > MAX_SLOTS:
            raise InputError(f"ranks lists {self.slots} adapter slots; the limit is {MAX_SLOTS}")
        if self.top_k > self.experts:
            raise InputError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        if self.intermediate % self.tp_size:
            raise InputError(f"tp_size ({self.tp_size}) must divide intermediate ({self.intermediate})")
        shard = self.intermediate // self.tp_size
        if self.weight_format == "mxfp4" and (self.hidden % MXFP4_BLOCK or shard % MXFP4_BLOCK):
            raise InputError(
                f"mxfp4 needs hidden ({self.hidden}) and each rank's intermediate ({shard}) "
                f"to be multiples of {MXFP4_BLOCK}"
            )

        if self.weight_format == "fp8-block" and self.tp_size > 1 and shard % FP8_BLOCK:
            raise InputError(f"fp8-block needs each rank's intermediate ({shard}) to be a multiple of {FP8_BLOCK}")

    def _check_kinds_agree(self) -> None:
        if self.fp8_activations and self.weight_format not in FP8_FORMATS:
            raise InputError(f"fp8_activations needs FP8 weights; weight_format is {self.weight_format}")
        if self.values in _PLAIN_ONLY_VALUES and self.weight_format != "plain":
            raise InputError(f"values {self.values!r} needs plain weights; weight_format is {self.weight_format}")
        if self.values in (*_PLAIN_ONLY_VALUES, "exact") and self.source is not None:
            raise InputError(f"values {self.values!r} sets the weights, so it cannot go with a source")
        if self.values == "exact" and (
            self.ranks
            or self.bias
            or self.top_k > MAX_EXACT_TOP_K
            or self.activation == "swiglu_oai"
            or self.weight_format == "mxfp4"
        ):
            raise InputError(
                f"values 'exact' allows no adapters, bias, mxfp4, swiglu_oai or top_k over {MAX_EXACT_TOP_K}"
            )

    @property
    def slots(self) -> int:
        return len(self.ranks)

    @property
    def owned_experts(self) -> tuple[int, ...]:
        """The global id of each local expert."""
        return tuple(range(self.experts)) if self.local_experts is None else self.local_experts

    @property
    def id(self) -> str:
        """A short name. Fields at their default are left out, so adding a field renames no case."""
        values = asdict(self)
        chosen = {f.name: values[f.name] for f in fields(self) if values[f.name] != f.default}
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:10]

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, data: Any) -> "Case":
        if not isinstance(data, dict):
            raise InputError("a case must be a JSON object")
        data = dict(data)
        version = data.pop("version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise InputError(f"the case has version {version!r:.60}; this moecheck reads {FORMAT_VERSION}")
        if isinstance(data.get("source"), dict):
            data["source"] = Source(**_known_fields(Source, data["source"]))
        return cls(**_known_fields(cls, data))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Case":
        return cls.from_dict(parse_json(text, "the case"))

    def __str__(self) -> str:
        parts = [
            f"{DTYPES[self.dtype]} {self.weight_format}{'+act' * self.fp8_activations} {self.activation}"
            + " bias" * self.bias,
            f"T={self.tokens} E={self.experts} k={self.top_k} H={self.hidden} I={self.intermediate}",
        ]
        if self.source:
            parts.insert(0, f"layer {self.source.layer}")
        if self.ranks:
            low, high = min(self.ranks), max(self.ranks)
            off = f" ({len(self.disabled)} off)" if self.disabled else ""
            parts.append(f"L={self.slots}{off} R={low}" + (f"..{high}" if high > low else ""))
        if self.local_experts is not None:
            first = f" from {self.local_experts[0]}" if self.local_experts else ""
            parts.append(f"{len(self.local_experts)} local{first}")
        if self.tp_size > 1:
            parts.append(f"tp {self.tp_rank}/{self.tp_size}")
        parts += [name for name in (self.values, self.indices) if name not in ("unit", "int32")]
        return "  ".join(parts + ["+relations"] * self.relations)


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON. Given bytes, a byte-order mark and UTF-16 are fine."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error


def _require_int(name: str, value: Any, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}; got {value!r:.60}")


def _known_fields(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    names = {f.name: f.default is MISSING for f in fields(kind)}
    if unknown := [name for name in data if name not in names]:
        raise InputError(f"unknown field {unknown[0]!r:.60}; the fields are {', '.join(names)}")
    if missing := [name for name, required in names.items() if required and name not in data]:
        raise InputError(f"missing field {missing[0]!r}")
    return data
