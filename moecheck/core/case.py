"""A case: the few numbers from which a problem's tensors are rebuilt, bit for bit, anywhere."""

import functools
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import MISSING, asdict, dataclass, fields, replace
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
VALUES = ("unit", "outliers", "heavy_tails", "loud_token", "faint", *_PLAIN_ONLY_VALUES, "exact")
ACTIVATIONS = ("silu", "gelu", "swiglu_oai")
UNGATED_ACTIVATIONS = ("silu_no_mul", "gelu_no_mul", "relu2_no_mul")
ALL_ACTIVATIONS = (*ACTIVATIONS, *UNGATED_ACTIVATIONS)
ROUTINGS = ("uniform", "skewed", "hot", "sparse")
ASSIGNMENTS = ("mixed", "single", "last", "base")
ROUTERS = ("softmax", "softmax-raw", "sigmoid", "sigmoid-grouped")
PROJECTIONS = ("gate_up", "down")
TRANSPORTS = ("in-turn", "all-reduce", "all-to-all")
MAX_CALLS = 16
MAX_WORLD = 64
# Parts of the formula, and forms of input, that a target gets only if it says that it takes them.
OPT_INS = ("fp8_activations", "weight_on_input", "negative_ids", "strided_x", "shared_a", "shared_factors")

_ROUTED = ("experts", "top_k", "routing", "local_experts", "indices", "negative_ids", "past_limit")
_SLOTS = ("ranks", "disabled", "assignment")
_MATMUL = (*_ROUTED, "hidden", "intermediate", "dtype", "values", "activation", "projection")
# Beside tokens and seed, the fields that each built-in stage reads. Its other fields stay at their plainest.
STAGE_FIELDS = {
    "route": ("experts", "top_k", "dtype", "values", "router", "logit_shift", "strided_x", "relations", "past_limit"),
    "align": (*_ROUTED, *_SLOTS, "block_size"),
    "lora": (*_MATMUL, *_SLOTS),
    "project": (*_MATMUL, "weight_format", "bias", "fp8_activations"),
    "activate": ("intermediate", "dtype", "values", "activation"),
    "combine": (*_ROUTED, "hidden", "dtype", "values"),
}
_OF_STAGES_ONLY = ("block_size", "router", "logit_shift", "projection")
_OF_LAYERS_ONLY = ("split", "calls", "relations")

_RANGES = {
    "tokens": (0, 2**24),
    "hidden": (1, 2**17),
    "intermediate": (1, 2**17),
    "experts": (1, 2**16),
    "top_k": (1, 64),
    "shared_intermediate": (0, 2**17),
    "tp_size": (1, 1024),
    "block_size": (1, 1024),
    "logit_shift": (-1000, 1000),
    "seed": (0, 2**63 - 1),
}
CHOICES: dict[str, Collection[str]] = {
    "dtype": DTYPES,
    "weight_format": WEIGHT_FORMATS,
    "activation": ALL_ACTIVATIONS,
    "assignment": ASSIGNMENTS,
    "router": ROUTERS,
    "projection": PROJECTIONS,
    "routing": ROUTINGS,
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
class AdapterFile:
    """One layer of a PEFT adapter. `lora_a_side` is the side of fused experts that lora_A is, if shapes cannot tell."""

    path: str
    layer: int
    lora_a_side: str | None = None

    def __post_init__(self) -> None:
        _require_int("an adapter's layer", self.layer, 0, 2**16)
        if not isinstance(self.path, str):
            raise InputError("an adapter's path must be text")
        if self.lora_a_side not in (None, "input", "output"):
            raise InputError(f"lora_a_side must be input or output; got {self.lora_a_side!r:.60}")


@dataclass(frozen=True)
class Split:
    """A layer spread over `ep · tp` ranks, which are judged each and together. Rank `r` is `divmod(r, tp)`."""

    ep: int = 1
    tp: int = 1
    owners: tuple[int, ...] = ()  # the expert-parallel rank of each expert; empty for contiguous, even runs
    sharded_adapters: bool = False
    transport: str = "in-turn"

    def __post_init__(self) -> None:
        _require_int("split.ep", self.ep, 1, MAX_WORLD)
        _require_int("split.tp", self.tp, 1, MAX_WORLD // self.ep)
        if not isinstance(self.owners, list | tuple):
            raise InputError(f"split.owners must be a list of integers; got {self.owners!r:.60}")
        for owner in self.owners:
            _require_int("each of split.owners", owner, 0, self.ep - 1)
        object.__setattr__(self, "owners", tuple(self.owners))
        if not isinstance(self.sharded_adapters, bool) or (self.sharded_adapters and self.tp == 1):
            raise InputError("split.sharded_adapters must be true or false, and true only with a tp above 1")
        if self.transport not in TRANSPORTS:
            raise InputError(f"split.transport must be one of {', '.join(TRANSPORTS)}; got {self.transport!r:.60}")

    @property
    def world(self) -> int:
        return self.ep * self.tp

    def local_experts(self, experts: int, ep_rank: int) -> tuple[int, ...]:
        if self.owners:
            return tuple(e for e, owner in enumerate(self.owners) if owner == ep_rank)
        return tuple(range(experts * ep_rank // self.ep, experts * (ep_rank + 1) // self.ep))

    def __str__(self) -> str:
        parts = [f"ep={self.ep}" + " placed" * bool(self.owners)] * (self.ep > 1)
        parts += [f"tp={self.tp}" + " sharded" * self.sharded_adapters] * (self.tp > 1)
        return " ".join(parts + [self.transport] * (self.transport != "in-turn")) or "one rank"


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
    weight_on_input: bool = False
    shared_intermediate: int = 0
    negative_ids: bool = False
    strided_x: bool = False
    calls: tuple[int, ...] = ()
    split: Split | None = None
    past_limit: bool = False
    shared_a: bool = False
    shared_factors: bool = False
    adapters: tuple[AdapterFile, ...] = ()
    stage: str = "layer"
    block_size: int = 16
    router: str = "softmax"
    projection: str = "gate_up"
    logit_shift: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            _require_int(name, getattr(self, name), low, high)
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r:.60}")
        for name in ("bias", "relations", "past_limit", *OPT_INS):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false; got {getattr(self, name)!r:.60}")
        if not isinstance(self.source, Source | None):
            raise InputError("source must be an object with model, layer and prompt")
        if not isinstance(self.split, Split | None):
            raise InputError("split must be an object with ep and tp")
        _require_int("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        self._freeze_list("ranks", 1, MAX_RANK, distinct=False)
        self._freeze_list("disabled", 0, self.slots - 1, distinct=True)
        if self.local_experts is not None:
            self._freeze_list("local_experts", 0, self.experts - 1, distinct=True)
        self._freeze_list("calls", *_RANGES["tokens"], distinct=False)
        self._check_sizes_agree()
        self._check_kinds_agree()
        self._check_adapters()
        self._check_stage()
        if self.split is not None:
            self._check_split(self.split)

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
        if len(self.calls) > MAX_CALLS:
            raise InputError(f"calls lists {len(self.calls)} calls; the limit is {MAX_CALLS}")
        if self.hidden % (step := size_step(self.weight_format, 1)):
            raise InputError(f"{self.weight_format} needs hidden ({self.hidden}) to be a multiple of {step}")
        step, ranks = size_step(self.weight_format, self.tp), f" on {self.tp} tensor-parallel ranks" * (self.tp > 1)
        for name in ("intermediate", "shared_intermediate"):
            if (size := getattr(self, name)) % step:
                raise InputError(f"{self.weight_format}{ranks} needs {name} ({size}) to be a multiple of {step}")

    def _check_adapters(self) -> None:
        if not isinstance(self.adapters, list | tuple) or not all(isinstance(a, AdapterFile) for a in self.adapters):
            raise InputError("adapters must be a list of objects with path and layer")
        object.__setattr__(self, "adapters", tuple(self.adapters))
        if self.adapters and len(self.adapters) != self.slots:
            raise InputError(f"ranks must list the rank of each of the {len(self.adapters)} adapters")
        if self.adapters and (self.shared_factors or self.values in _PLAIN_ONLY_VALUES or not self.gated):
            raise InputError("adapters from files need gated experts, and cannot be given other values")

    def _check_stage(self) -> None:
        if not isinstance(self.stage, str) or not re.fullmatch(r"[a-z][\w-]{0,39}", self.stage):
            raise InputError(f"stage must be a short lower-case name; got {self.stage!r:.60}")
        for name, plain in unused_fields(self.stage).items():
            if getattr(self, name) != plain:
                raise InputError(f"{name} has no meaning for {describe_stage(self.stage)}")
        if self.stage in STAGE_FIELDS and (self.values == "exact" or self.tokens * self.top_k > _RANGES["tokens"][1]):
            raise InputError("a stage takes no values 'exact', and at most 2²⁴ for tokens times top_k")
        if self.logit_shift and not self.router.startswith("softmax"):
            raise InputError("logit_shift needs a softmax router: only that gives the same answer after a shift")
        if self.stage == "lora" and not self.ranks:
            raise InputError("the lora stage needs ranks")

    def at_stage(self, stage: str, **changes: Any) -> "Case":
        """The case with those changes, and with all that `stage` does not read at its plainest."""
        return replace(self, **(changes | unused_fields(stage)), stage=stage)

    def _check_split(self, split: Split) -> None:
        if self.local_experts is not None or self.tp_size > 1 or self.relations or self.calls:
            raise InputError("split covers all ranks, so it cannot go with local_experts, tp_size, relations or calls")
        if split.owners and len(split.owners) != self.experts:
            raise InputError(f"split.owners must list each of the {self.experts} experts; it has {len(split.owners)}")
        if split.sharded_adapters and (not self.ranks or self.rank % split.tp or self.hidden % split.tp):
            raise InputError("split.sharded_adapters needs adapters, and tp to divide hidden and the largest rank")

    def _check_kinds_agree(self) -> None:
        if self.fp8_activations and self.weight_format not in FP8_FORMATS:
            raise InputError(f"fp8_activations needs FP8 weights; weight_format is {self.weight_format}")
        if self.values in _PLAIN_ONLY_VALUES and self.weight_format != "plain":
            raise InputError(f"values {self.values!r} needs plain weights; weight_format is {self.weight_format}")
        if self.values in (*_PLAIN_ONLY_VALUES, "exact") and self.source is not None:
            raise InputError(f"values {self.values!r} sets the weights, so it cannot go with a source")
        if self.source is not None and self.shared_intermediate:
            raise InputError("shared_intermediate cannot go with a source: only routed experts are read")
        if self.values == "exact" and (self.weight_on_input or self.shared_intermediate or self.calls):
            raise InputError("values 'exact' allows no weight_on_input, shared_intermediate or calls")
        if self.values == "exact" and (
            self.ranks
            or self.bias
            or self.top_k > MAX_EXACT_TOP_K
            or self.activation not in ("silu", "gelu")
            or self.weight_format == "mxfp4"
        ):
            raise InputError(
                f"values 'exact' needs silu or gelu, and no adapters, bias, mxfp4 or top_k over {MAX_EXACT_TOP_K}"
            )

    @property
    def slots(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        """The largest of the adapters'."""
        return max(self.ranks, default=0)

    @property
    def has_expert_map(self) -> bool:
        return self.local_experts is not None or (self.split is not None and self.split.ep > 1)

    @property
    def gated(self) -> bool:
        return self.activation in ACTIVATIONS

    @property
    def tp(self) -> int:
        """How many ranks share I, whether the case is one of them or all."""
        return self.tp_size if self.split is None else self.split.tp

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def weight_bytes(self) -> int:
        """Of the base weights with their scales, before any tensor-parallel cut."""
        experts = self.experts if self.local_experts is None else len(self.local_experts)
        elements = (2 + self.gated) * self.hidden * (experts * self.intermediate + self.shared_intermediate)
        return int(elements * {"plain": self.item_bytes, "mxfp4": 17 / 32}.get(self.weight_format, 1.01))

    @property
    def owned_experts(self) -> tuple[int, ...]:
        """The global id of each local expert."""
        return tuple(range(self.experts)) if self.local_experts is None else self.local_experts

    @property
    def id(self) -> str:
        """A short name. Fields at their default are left out, so adding a field renames no case."""
        return hashlib.sha256(json.dumps(self._chosen(), sort_keys=True).encode()).hexdigest()[:10]

    def _chosen(self) -> dict[str, Any]:
        values = asdict(self)
        return {f.name: values[f.name] for f in fields(self) if values[f.name] != f.default}

    def to_dict(self, brief: bool = False) -> dict[str, Any]:
        """`brief` leaves out the fields that are at their default."""
        return {"version": FORMAT_VERSION, **(self._chosen() if brief else asdict(self))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, data: Any) -> "Case":
        if not isinstance(data, dict):
            raise InputError("a case must be a JSON object")
        data = dict(data)
        version = data.pop("version", FORMAT_VERSION)
        if type(version) is not int or version != FORMAT_VERSION:
            raise InputError(f"the case has version {version!r:.60}; this moecheck reads {FORMAT_VERSION}")
        if isinstance(data.get("source"), dict):
            data["source"] = Source(**_known_fields(Source, data["source"], " in source"))
        if isinstance(data.get("split"), dict):
            data["split"] = Split(**_known_fields(Split, data["split"], " in split"))
        if isinstance(data.get("adapters"), list | tuple):
            data["adapters"] = [
                AdapterFile(**_known_fields(AdapterFile, each, " in adapters")) if isinstance(each, dict) else each
                for each in data["adapters"]
            ]
        return cls(**_known_fields(cls, data))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Case":
        return cls.from_dict(parse_json(text, "the case"))

    def __str__(self) -> str:
        unused = unused_fields(self.stage)
        kinds = {
            "dtype": DTYPES[self.dtype],
            "weight_format": self.weight_format + "+act" * self.fp8_activations,
            "activation": self.activation,
            "router": self.router,
            "projection": self.projection,
            "block_size": f"block={self.block_size}",
        }
        letters = {"tokens": "T", "experts": "E", "top_k": "k", "hidden": "H", "intermediate": "I"}
        parts = [
            " ".join(text for name, text in kinds.items() if name not in unused) + " bias" * self.bias,
            " ".join(f"{letter}={getattr(self, name)}" for name, letter in letters.items() if name not in unused),
        ]
        if self.stage != "layer":
            parts.insert(0, f"{self.stage}:")
        if self.source:
            parts.insert(0, f"layer {self.source.layer}")
        if self.ranks:
            low, high = min(self.ranks), max(self.ranks)
            off = f" ({len(self.disabled)} off)" if self.disabled else ""
            ranks = (f" R={low}" + f"..{high}" * (high > low)) * (self.stage != "align")
            parts.append(f"L={self.slots}{off}{ranks}" + " from files" * bool(self.adapters))
        if self.local_experts is not None:
            first = f" from {self.local_experts[0]}" if self.local_experts else ""
            parts.append(f"{len(self.local_experts)} local{first}")
        if self.tp_size > 1:
            parts.append(f"tp {self.tp_rank}/{self.tp_size}")
        if self.split:
            parts.append(str(self.split))
        if self.shared_intermediate:
            parts.append(f"shared={self.shared_intermediate}")
        if self.logit_shift:
            parts.append(f"logits {self.logit_shift:+}")
        if self.calls:
            parts.append("then T=" + ",".join(map(str, self.calls)))
        inputs = (self.routing, self.assignment, self.values, self.indices)
        parts += [name for name in inputs if name not in ("uniform", "mixed", "unit", "int32")]
        parts += [name.replace("_", " ") for name in (*OPT_INS[1:], "past_limit") if getattr(self, name)]
        return "  ".join(parts + ["+relations"] * self.relations)


@functools.cache
def unused_fields(stage: str) -> dict[str, Any]:
    """The fields that `stage` does not read, with their plainest values."""
    plain = {each.name: 1 if each.default is MISSING else each.default for each in fields(Case)}
    if stage in STAGE_FIELDS:
        return {name: plain[name] for name in plain if name not in ("tokens", "seed", "stage", *STAGE_FIELDS[stage])}
    return {name: plain[name] for name in _OF_STAGES_ONLY + _OF_LAYERS_ONLY * (stage != "layer")}


def describe_stage(stage: str) -> str:
    return "the whole layer" if stage == "layer" else f"the {stage} stage"


def size_step(weight_format: str, parts: int) -> int:
    """What a size must be a multiple of, to be cut into that many parts."""
    block = MXFP4_BLOCK if weight_format == "mxfp4" else FP8_BLOCK if weight_format == "fp8-block" and parts > 1 else 1
    return parts * block


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON. Given bytes, a byte-order mark and UTF-16 are fine."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error


def _require_int(name: str, value: Any, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}; got {value!r:.60}")


def _known_fields(kind: type, data: dict[str, Any], where: str = "") -> dict[str, Any]:
    names = {f.name: f.default is MISSING for f in fields(kind)}
    if unknown := [name for name in data if name not in names]:
        raise InputError(f"unknown field {unknown[0]!r:.60}{where}; the fields are {', '.join(names)}")
    if missing := [name for name, required in names.items() if required and name not in data]:
        raise InputError(f"missing field {missing[0]!r}{where}")
    return data
