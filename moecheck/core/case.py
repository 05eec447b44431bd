"""A case: the few numbers from which a problem's tensors are rebuilt, bit for bit, anywhere."""

import functools
import hashlib
import json
import math
import re
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any

from moecheck.core.activation import OWN_NAME, Activation, is_gated
from moecheck.core.case_parts import AdapterFile, Source, Split
from moecheck.core.errors import InputError
from moecheck.core.fields import OWN_STAGE, Declaration, between, declare, require_int
from moecheck.core.formats import WEIGHT_FORMATS, find_format
from moecheck.core.formats.base import USUAL_GROUP, WHOLE_ROW, WeightFormat
from moecheck.core.formulas import ALL_ACTIVATIONS, FORMULAS
from moecheck.core.input_quantization import RULES, UNQUANTIZED
from moecheck.core.parsing import known_fields, parse_json
from moecheck.core.router import ROUTERS

FORMAT_VERSION = 1
MAX_TOKENS = 2**24
MAX_SLOTS = 32
MAX_RANK = 256
MAX_CALLS = 16
MAX_EXACT_TOP_K = 10

STAGES = ("route", "align", "lora", "project", "activate", "combine", "block", "masked")
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
INDEX_LAYOUTS = ("int32", "int64", "strided")
_PLAIN_ONLY_VALUES = ("constant", "positive", "cancelling")
VALUES = ("unit", "outliers", "heavy_tails", "loud_token", "faint", "zeros", *_PLAIN_ONLY_VALUES, "exact")
ROUTINGS = ("uniform", "skewed", "hot", "sparse")
PROJECTIONS = ("gate_up", "down")
# exp overflows float32 above the first, and underflows below the second. A lane padded with zero would win over that.
LOGIT_SHIFTS = (100, -110)
GROUP_SIZES = (USUAL_GROUP, 64, 128, WHOLE_ROW)
BACKWARD_FLAGS = ("backward", "base_gradients", "strided_gradient")
FORWARD_ONLY = ("relations", "fp8_activations", "input_quantization", "padded_tokens", "shared_factors")
FROM_AN_ADAPTER = ("hidden", "intermediate", "experts", "activation")  # the fields that such files must fit
FROM_A_CHECKPOINT = (*FROM_AN_ADAPTER, "top_k", "weight_format", "group_size", "zero_points", "bias")
RARELY = (False, False, False, False, True)

# These names were free for one's own stages before they were built in. Such a stage has another name in its cases.
RENAMED_OWN_STAGES = {name: f"own:{name}" for name in ("block", "masked")}

_STAGE_NAME = re.compile("|".join((r"[a-z][\w-]{0,39}", *RENAMED_OWN_STAGES.values())))
_WHOLE = {"layer", OWN_STAGE}
_ALL = _WHOLE | set(STAGES)
_ROUTED = _ALL - {"route", "activate"}
_GIVEN_IDS = _ROUTED - {"block", "masked"}
_ROUTERS = {"route", "block"}
_EXPERTS = _WHOLE | {"block", "masked"}
_SUMMED = _WHOLE | {"block"}
_MATMULS = {"lora", "project"}
_ADAPTED = _EXPERTS | {"align", "lora"}


def _opt_in(name: str, words: str, **more: Any) -> Any:
    """A part of the formula, or a form of input, that a target gets only if it says that it takes it."""
    return declare(False, **{"values": bool, "role": "call", "supports": name, "draws": RARELY, "words": words} | more)


@dataclass(frozen=True)
class Case:
    """The recipe for one `Problem`. docs/cases.md describes each field, and `Declaration` what is declared of it."""

    tokens: int = declare(values=between(0, MAX_TOKENS), read_by=_ALL, words="T")
    hidden: int = declare(values=between(1, 2**17), read_by=_EXPERTS | _MATMULS | {"combine"}, words="H", option="H")
    intermediate: int = declare(
        values=between(1, 2**17), read_by=_EXPERTS | _MATMULS | {"activate"}, words="I", option="I"
    )
    experts: int = declare(values=between(1, 2**16), read_by=_ROUTED | {"route"}, words="E", option="E")
    top_k: int = declare(values=between(1, 64), read_by=_ROUTED | {"route"}, words="k", option="k")
    dtype: str = declare(
        "bfloat16",
        values=DTYPES,
        read_by=_ALL - {"align"},
        role="layer",
        supports="dtypes",
        draws=(*DTYPES, "bfloat16"),
        words="in {}",
        option=", ".join(DTYPES),
    )
    weight_format: str = declare(
        "plain",
        values=WEIGHT_FORMATS,
        read_by=_EXPERTS | {"project"},
        role="layer",
        supports="weight_formats",
        draws=[name for name, each in WEIGHT_FORMATS.items() for _ in range(each.odds)],
        words="with {} weights",
        option=", ".join(WEIGHT_FORMATS),
    )
    activation: str = declare(
        "silu",
        values=ALL_ACTIVATIONS,
        also=OWN_NAME,
        read_by=_EXPERTS | _MATMULS | {"activate"},
        role="layer",
        supports="activations",
        draws=[name for name in ALL_ACTIVATIONS for _ in range(3 if is_gated(name) else 1)],
        words="with {}",
        option=", ".join(ALL_ACTIVATIONS),
    )
    bias: bool = _opt_in("bias", "with biases", read_by=_EXPERTS | {"project"}, role="layer", draws=(False, True))
    ranks: tuple[int, ...] = declare((), read_by=_ADAPTED)
    disabled: tuple[int, ...] = declare((), read_by=_ADAPTED)
    assignment: str = declare(
        "mixed",
        values=("mixed", "single", "last", "base"),
        read_by=_ADAPTED,
        role="data",
        draws=("mixed",) * 10 + ("single", "single", "last", "last", "base"),
        words="with the {} assignment of slots",
    )
    routing: str = declare(
        "uniform", values=ROUTINGS, read_by=_ROUTED, role="data", draws=("uniform", *ROUTINGS), words="with {} routing"
    )
    values: str = declare(
        "unit",
        values=VALUES,
        read_by=_ALL - {"align"},
        role="data",
        draws=("unit",) * 11 + (*VALUES, "heavy_tails"),
        words="with {} values",
    )
    local_experts: tuple[int, ...] | None = declare(None, read_by=_ROUTED - {"masked"})
    tp_size: int = declare(1, values=between(1, 1024))
    tp_rank: int = declare(0)
    seed: int = declare(0, values=between(0, 2**63 - 1), read_by=_ALL)
    source: Source | None = declare(None)
    fp8_activations: bool = _opt_in(
        "fp8_activations",
        "with FP8 activations",
        read_by=_EXPERTS | {"project"},
        draws=(False, True),
        option="With FP8 weights.",
    )
    indices: str = declare(
        "int32",
        values=INDEX_LAYOUTS,
        read_by=_GIVEN_IDS,
        role="call",
        supports="indices",
        draws=("int32", *INDEX_LAYOUTS),
        words="with {} indices",
    )
    relations: bool = declare(False, values=bool, read_by={"layer", "route"}, role="call")
    weight_on_input: bool = _opt_in("weight_on_input", "with the routing weight on the input", read_by=_SUMMED)
    shared_intermediate: int = declare(0, values=between(0, 2**17), read_by=_SUMMED, words="a shared expert's I")
    negative_ids: bool = _opt_in("negative_ids", "with expert ids of -1", read_by=_GIVEN_IDS)
    strided_x: bool = _opt_in("strided_x", "with a strided input", read_by=_SUMMED | {"route"})
    calls: tuple[int, ...] = declare((), read_by={"layer", "block", "masked"})
    split: Split | None = declare(None, read_by={"layer"})
    past_limit: bool = declare(False, values=bool, read_by=_ROUTED | {"route"}, role="call")
    shared_a: bool = _opt_in("shared_a", "with one A for gate and up", read_by=_SUMMED)
    shared_factors: bool = _opt_in("shared_factors", "with factors that experts share", read_by=_SUMMED)
    adapters: tuple[AdapterFile, ...] = declare(())
    stage: str = declare("layer", read_by=_ALL)
    block_size: int = declare(
        16,
        values=between(1, 1024),
        read_by={"align"},
        role="call",
        draws=(16, 16, 32, 64, 128, 8, 1, 48, 256),
        words="a block size",
    )
    router: str = declare(
        "softmax",
        values=ROUTERS,
        read_by=_ROUTERS,
        role="call",
        supports="routers",
        draws=tuple(ROUTERS),
        words="with the {} router",
    )
    projection: str = declare(
        "gate_up", values=PROJECTIONS, read_by=_MATMULS, role="call", draws=PROJECTIONS, words="in the {} projection"
    )
    logit_shift: int = declare(
        0, values=between(-1000, 1000), read_by=_ROUTERS, role="call", draws=(0, 0, 0, *LOGIT_SHIFTS)
    )
    group_size: int = declare(
        USUAL_GROUP,
        values=between(WHOLE_ROW, 2**17),
        read_by=_EXPERTS | {"project"},
        role="layer",
        supports="group_sizes",
        draws=GROUP_SIZES,
        words="a group size",
        option="Of INT4 and INT8 weights; -1 for a whole row.",
    )
    zero_points: bool = _opt_in(
        "zero_points", "with zero points", read_by=_EXPERTS | {"project"}, role="layer", draws=(False, True)
    )
    activation_parameters: tuple[float, ...] = declare((), read_by=_EXPERTS | {"activate"}, role="layer")
    input_quantization: str = declare(
        UNQUANTIZED,
        values=(UNQUANTIZED, *RULES),
        read_by=_EXPERTS | {"project"},
        role="call",
        supports="input_quantizations",
        draws=(UNQUANTIZED, *RULES),
        is_rare=True,
        words="with inputs quantized as {}",
        option=", ".join((UNQUANTIZED, *RULES)),
    )
    repeated_ids: bool = _opt_in("repeated_ids", "with an expert twice in a token", read_by=_GIVEN_IDS)
    padded_tokens: bool = _opt_in("padded_tokens", "with padding tokens of NaN", read_by=_SUMMED)
    shared_gate: bool = _opt_in("shared_gate", "with a gate on the shared expert", read_by={"block"})
    saved_call: str | None = declare(None, read_by={"layer"})  # a file with all the tensors, which the rest describes
    backward: bool = declare(False, values=bool, read_by={"layer"}, option="Judge the gradients too.")
    base_gradients: bool = declare(
        False, values=bool, read_by={"layer"}, option="As --backward, with those of the base weights and biases."
    )
    strided_gradient: bool = declare(
        False, values=bool, read_by={"layer"}, role="call", words="with an incoming gradient that is not contiguous"
    )
    equal_global_scales: bool = declare(False, values=bool, read_by=_EXPERTS | {"project"}, role="layer")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not DEFAULTS.get(name, MISSING):
                FIELDS[name].check(name, value)
        if not isinstance(self.source, Source | None):
            raise InputError("source must be an object with model, layer and prompt")
        if not isinstance(self.split, Split | None):
            raise InputError("split must be an object with ep and tp")
        if not isinstance(self.saved_call, str | None):
            raise InputError("saved_call must be a file's path")
        require_int("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        self._freeze_list("ranks", 1, MAX_RANK, distinct=False)
        self._freeze_list("disabled", 0, self.slots - 1, distinct=True)
        if self.local_experts is not None:
            self._freeze_list("local_experts", 0, self.experts - 1, distinct=True)
        self._freeze_list("calls", 0, MAX_TOKENS, distinct=False)
        self._check_parameters()
        self._check_groups()
        self._check_sizes_agree()
        self._check_kinds_agree()
        self._check_adapters()
        self._check_stage()
        self._check_backward()
        if self.split is not None:
            self._check_split(self.split)

    def _freeze_list(self, name: str, low: int, high: int, distinct: bool) -> None:
        values = getattr(self, name)
        if not isinstance(values, list | tuple | range):
            raise InputError(f"{name} must be a list of integers; got {values!r:.60}")
        for value in values:
            require_int(f"each of {name}", value, low, high)
        if distinct and len(set(values)) < len(values):
            raise InputError(f"{name} lists a value twice")
        object.__setattr__(self, name, tuple(values))

    def _check_parameters(self) -> None:
        values = self.activation_parameters
        if not isinstance(values, list | tuple) or not all(type(v) in (int, float) and abs(v) < 1e30 for v in values):
            raise InputError(f"activation_parameters must be a list of finite numbers; got {values!r:.60}")
        checked = Activation.with_parameters(self.activation, values).case_parameters if values else ()
        object.__setattr__(self, "activation_parameters", checked)

    def _check_groups(self) -> None:
        if self.group_size != WHOLE_ROW and (not self.group_size or self.group_size % 2):
            raise InputError(f"group_size must be even and above zero, or -1 for a whole row; got {self.group_size}")
        if (self.group_size != USUAL_GROUP or self.zero_points) and not WEIGHT_FORMATS[self.weight_format].has_groups:
            raise InputError(f"group_size and zero_points are for int4 and int8; weight_format is {self.weight_format}")

    def _check_sizes_agree(self) -> None:
        if self.slots > MAX_SLOTS:
            raise InputError(f"ranks lists {self.slots} adapter slots; the limit is {MAX_SLOTS}")
        if self.top_k > self.experts:
            raise InputError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        if len(self.calls) > MAX_CALLS:
            raise InputError(f"calls lists {len(self.calls)} calls; the limit is {MAX_CALLS}")
        what = self.weight_format + f" with {self.input_quantization} inputs" * (self.input_quantization in RULES)
        if self.hidden % (step := self.size_step(1)):
            raise InputError(f"{what} needs hidden ({self.hidden}) to be a multiple of {step}")
        step, ranks = self.size_step(self.tp), f" on {self.tp} tensor-parallel ranks" * (self.tp > 1)
        for name in ("intermediate", "shared_intermediate"):
            if (size := getattr(self, name)) % step:
                raise InputError(f"{what}{ranks} needs {name} ({size}) to be a multiple of {step}")

    def size_step(self, parts: int) -> int:
        return size_step(self.weight_format, parts, self.group_size, self.input_quantization)

    def _check_adapters(self) -> None:
        if not isinstance(self.adapters, list | tuple) or not all(isinstance(a, AdapterFile) for a in self.adapters):
            raise InputError("adapters must be a list of objects with path and layer")
        object.__setattr__(self, "adapters", tuple(self.adapters))
        if self.adapters and len(self.adapters) != self.slots:
            raise InputError(f"ranks must list the rank of each of the {len(self.adapters)} adapters")
        if self.adapters and (self.shared_factors or self.values in _PLAIN_ONLY_VALUES or not self.gated):
            raise InputError("adapters from files need gated experts, and cannot be given other values")

    def _check_stage(self) -> None:
        if not isinstance(self.stage, str) or not _STAGE_NAME.fullmatch(self.stage):
            raise InputError(f"stage must be a short lower-case name; got {self.stage!r:.60}")
        for name, plain in unused_fields(self.stage).items():
            if getattr(self, name) != plain:
                raise InputError(f"{name} has no meaning for {describe_stage(self.stage)}")
        if self.stage in STAGES and (self.values == "exact" or self.tokens * self.top_k > MAX_TOKENS):
            raise InputError("a stage takes no values 'exact', and at most 2²⁴ for tokens times top_k")
        if self.logit_shift and not self.router.startswith("softmax"):
            raise InputError("logit_shift needs a softmax router: only that gives the same answer after a shift")
        if self.stage == "lora" and not self.ranks:
            raise InputError("the lora stage needs ranks")

    def _check_backward(self) -> None:
        if not self.backward and (self.base_gradients or self.strided_gradient):
            raise InputError("base_gradients and strided_gradient need backward")
        if self.base_gradients and self.weight_format != "plain":
            raise InputError(f"base_gradients needs plain weights; weight_format is {self.weight_format}")
        if not self.backward:
            return
        for name in (name for name in FORWARD_ONLY if getattr(self, name) != DEFAULTS[name]):
            raise InputError(f"{name} is for the forward pass alone, and cannot go with backward")
        if self.values == "exact" or (
            self.split and (self.split.sharded_adapters or self.split.transport != "in-turn")
        ):
            raise InputError("backward takes no values 'exact', no sharded adapters and no ranks that run as processes")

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
        if self.fp8_activations and self.storage.family != "fp8":
            raise InputError(f"fp8_activations needs FP8 weights; weight_format is {self.weight_format}")
        if self.equal_global_scales and (not self.storage.has_global_scales or self.source is not None):
            raise InputError("equal_global_scales needs generated NVFP4 weights")
        if self.input_quantization in RULES and (self.fp8_activations or self.values == "exact"):
            raise InputError("input_quantization cannot go with fp8_activations, or with values 'exact'")
        if self.values in _PLAIN_ONLY_VALUES and self.weight_format != "plain":
            raise InputError(f"values {self.values!r} needs plain weights; weight_format is {self.weight_format}")
        if self.values in (*_PLAIN_ONLY_VALUES, "exact") and self.source is not None:
            raise InputError(f"values {self.values!r} sets the weights, so it cannot go with a source")
        if self.source is not None and self.shared_intermediate:
            raise InputError("shared_intermediate cannot go with a source: only routed experts are read")
        if self.values == "exact" and (
            self.weight_on_input or self.shared_intermediate or self.calls or self.padded_tokens
        ):
            raise InputError("values 'exact' allows no weight_on_input, shared_intermediate, calls or padding")
        if self.values == "exact":
            self._check_probe()

    def _check_probe(self) -> None:
        if self.ranks or self.bias or self.zero_points or self.top_k > MAX_EXACT_TOP_K:
            raise InputError(f"values 'exact' allows no adapters, bias, zero points or top_k over {MAX_EXACT_TOP_K}")
        for name, table in (("activation", FORMULAS), ("weight_format", WEIGHT_FORMATS)):
            suitable = [key for key, each in table.items() if each.holds_exact_probes]
            if getattr(self, name) not in suitable:
                raise InputError(f"values 'exact' needs {name} to be one of {', '.join(suitable)}")

    @property
    def storage(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.weight_format].in_groups(self.group_size, self.zero_points)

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
        return is_gated(self.activation)

    @property
    def tp(self) -> int:
        """How many ranks share I, whether the case is one of them or all."""
        return self.tp_size if self.split is None else self.split.tp

    @property
    def passes(self) -> int:
        """The work of a call, in forward passes."""
        return 3 if self.backward else 1

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def weight_bytes(self) -> int:
        """Of the base weights with their scales, before any tensor-parallel cut."""
        experts = self.experts if self.local_experts is None else len(self.local_experts)
        elements = (2 + self.gated) * self.hidden * (experts * self.intermediate + self.shared_intermediate)
        return int(elements * self.storage.bytes_per_weight(self.item_bytes))

    @property
    def owned_experts(self) -> tuple[int, ...]:
        """The global id of each local expert."""
        return tuple(range(self.experts)) if self.local_experts is None else self.local_experts

    @property
    def id(self) -> str:
        """A short name. Fields at their default are left out, so adding a field renames no case."""
        chosen = self._chosen()
        if self.stage in RENAMED_OWN_STAGES.values():
            chosen["stage"] = self.stage.removeprefix("own:")
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:10]

    def _chosen(self) -> dict[str, Any]:
        return {name: value for name, value in self._values().items() if value != DEFAULTS.get(name, MISSING)}

    def _values(self) -> dict[str, Any]:
        parts = {name: part and asdict(part) for name, part in (("source", self.source), ("split", self.split))}
        return vars(self) | parts | {"adapters": tuple(each.to_dict() for each in self.adapters)}

    def to_dict(self, brief: bool = False) -> dict[str, Any]:
        """`brief` leaves out the fields that are at their default."""
        return {"version": FORMAT_VERSION, **(self._chosen() if brief else self._values())}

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
        lists_the_first_fields_alone = "block_size" in data and "group_size" not in data  # as 0.1.0 wrote every case
        if lists_the_first_fields_alone and str(data.get("stage")) in RENAMED_OWN_STAGES:
            data["stage"] = RENAMED_OWN_STAGES[data["stage"]]
        if isinstance(data.get("source"), dict):
            data["source"] = Source(**known_fields(Source, data["source"], " in source"))
        if isinstance(data.get("split"), dict):
            data["split"] = Split(**known_fields(Split, data["split"], " in split"))
        if isinstance(data.get("adapters"), list | tuple):
            data["adapters"] = [
                AdapterFile(**known_fields(AdapterFile, each, " in adapters")) if isinstance(each, dict) else each
                for each in data["adapters"]
            ]
        return cls(**known_fields(cls, data))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Case":
        return cls.from_dict(parse_json(text, "the case"))

    def __str__(self) -> str:
        unused = unused_fields(self.stage)
        groups = f" g={self.group_size}" * self.storage.has_groups
        parameters = f"({', '.join(f'{each:g}' for each in self.activation_parameters)})"
        kinds = {
            "dtype": DTYPES[self.dtype],
            "weight_format": self.weight_format + groups + "+act" * self.fp8_activations,
            "input_quantization": f"in={self.input_quantization}" * (self.input_quantization in RULES),
            "activation": self.activation + parameters * bool(self.activation_parameters),
            "router": self.router,
            "projection": self.projection,
            "block_size": f"block={self.block_size}",
        }
        letters = {name: FIELDS[name].words for name in ("tokens", "experts", "top_k", "hidden", "intermediate")}
        parts = [
            " ".join(text for name, text in kinds.items() if text and name not in unused) + " bias" * self.bias,
            " ".join(f"{letter}={getattr(self, name)}" for name, letter in letters.items() if name not in unused),
        ]
        if self.stage != "layer":
            parts.insert(0, f"{self.stage}:")
        if self.source:
            parts.insert(0, f"layer {self.source.layer}")
        if self.saved_call:
            parts.insert(0, "saved call")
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
        inputs = {name: getattr(self, name) for name in ("routing", "assignment", "values", "indices")}
        parts += [value for name, value in inputs.items() if value != DEFAULTS[name]]
        others = ("past_limit", "equal_global_scales", *BACKWARD_FLAGS)
        flags = [name for name in (*FLAGS, *others) if name not in ("bias", "fp8_activations")]
        parts += [name.replace("_", " ") for name in flags if getattr(self, name)]
        return "  ".join(parts + ["+relations"] * self.relations)


FIELDS: dict[str, Declaration] = {each.name: each.metadata["declared"] for each in fields(Case)}
DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Case) if each.default is not MISSING}
# The flags that `Supports` has too, and the fields whose values it lists.
FLAGS = tuple(name for name, each in FIELDS.items() if each.is_flag and each.supports)
LISTED = tuple(name for name, each in FIELDS.items() if each.choices and each.supports)


@functools.cache
def unused_fields(stage: str) -> dict[str, Any]:
    """The fields that `stage` does not read, with their plainest values."""
    reader = stage if stage in ("layer", *STAGES) else OWN_STAGE
    return {name: DEFAULTS.get(name, 1) for name, each in FIELDS.items() if reader not in each.read_by}


def describe_stage(stage: str) -> str:
    return "the whole layer" if stage == "layer" else f"the {stage} stage"


def size_step(weight_format: str, parts: int, group_size: int = USUAL_GROUP, inputs: str = UNQUANTIZED) -> int:
    """What a size must be a multiple of, to be cut into that many parts."""
    of_weights = find_format(weight_format).in_groups(group_size, False).size_step(parts)
    return math.lcm(of_weights, RULES[inputs].size_step(parts) if inputs in RULES else 1)
