"""What a target takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moecheck.core.activation import declare
from moecheck.core.case import (
    DTYPES,
    FIELDS,
    FLAGS,
    FORWARD_ONLY,
    GROUP_SIZES,
    LISTED,
    Case,
    describe_stage,
    unused_fields,
)
from moecheck.core.case_parts import Split
from moecheck.core.conditions import check_condition, holds
from moecheck.core.errors import InputError
from moecheck.core.router import DEFAULT_ROUTERS

DEFAULT_ACTIVATIONS = ("silu", "gelu", "swiglu_oai")
_ONE_RANK = Split()
_REFUSALS = {
    "indices": "{} indices are not supported",
    "input_quantization": "input_quantization {} is not supported",
    "router": "the {} router is not supported",
}
_LEAST = {"hidden_multiple": 1, "intermediate_multiple": 1, "max_experts": 1, "max_slots": 0, "max_rank": 1}


@dataclass(frozen=True)
class Supports:
    """A target's limits. A case outside them is skipped. The defaults are what a plain function gets."""

    dtypes: tuple[str, ...] = tuple(DTYPES)
    weight_formats: tuple[str, ...] = ("plain", "mxfp4")
    activations: tuple[Any, ...] = DEFAULT_ACTIVATIONS  # names; one's own is given as a torch function
    bias: bool = True
    expert_map: bool = True
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    max_experts: int | None = None
    max_slots: int | None = None
    max_rank: int | None = None
    fp8_activations: bool = False
    indices: tuple[str, ...] = ("int32",)  # also "int64" and "strided"
    cuda_graphs: bool = False  # a call can be captured, and a replay sees `set_adapters`
    negative_ids: bool = False  # −1 in `topk_ids`, for a pair with no expert
    strided_x: bool = False  # the rows of `x` lie further apart than H
    weight_on_input: bool = False
    shared_expert: bool = False
    sharded_adapters: bool = False  # fully sharded under tensor parallelism, with `p.tp_group`
    shared_a: bool = False  # gate and up may have one A, which `p.shared_a` then says
    shared_factors: bool = False  # all experts may have one A for gate, one for up, and one B for down
    # Combinations that it does not take, each under its reason: {"needs top-1": {"weight_on_input": True, ...}}.
    excludes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    stage: str = "layer"  # set from the target's own `stage`
    group_sizes: tuple[int, ...] = GROUP_SIZES  # of int4 and int8 weights; −1 for a whole row
    zero_points: bool = False
    activation_parameters: bool = False  # others than the defaults, as `p.activation.parameters` has them
    input_quantizations: tuple[str, ...] = ("none",)  # the rules that it follows, as `q.input_quantization` has them
    repeated_ids: bool = False  # one expert more than once among a token's
    padded_tokens: bool = False  # tokens that `p.padding` marks, whose rows of `x` are NaN
    routers: tuple[str, ...] = DEFAULT_ROUTERS  # of a stage that gets logits
    shared_gate: bool = False  # of a block: `p.shared_gate` may weight its shared expert
    one_adapter: bool = False  # as in a trainer, there is always one slot, and every token takes it
    widths: tuple[int, ...] = ()  # the only values of H, and of a rank's I, that it was compiled for; else any

    def __post_init__(self) -> None:
        for declared in (FIELDS[name] for name in LISTED):
            given = values = getattr(self, declared.supports)
            if declared.supports == "activations" and isinstance(given, Collection) and not isinstance(given, str):
                values = [declare(each) if callable(each) else each for each in given]
            if isinstance(values, str) or not isinstance(values, Collection) or not all(map(declared.takes, values)):
                values = ()
            if not values:
                known = ", ".join(declared.choices)
                raise InputError(f"Supports.{declared.supports} must list some of {known}; got {given!r:.80}")
            in_order = dict.fromkeys((*(each for each in declared.choices if each in values), *values))
            object.__setattr__(self, declared.supports, tuple(in_order))
        if not isinstance(self.group_sizes, list | tuple) or not self.group_sizes:
            raise InputError(f"Supports.group_sizes must list some sizes; got {self.group_sizes!r:.60}")
        for size in self.group_sizes:
            FIELDS["group_size"].check("each of Supports.group_sizes", size)
        object.__setattr__(self, "group_sizes", tuple(self.group_sizes))
        if not isinstance(self.widths, list | tuple) or any(type(each) is not int or each < 1 for each in self.widths):
            raise InputError(f"Supports.widths must list positive integers; got {self.widths!r:.60}")
        object.__setattr__(self, "widths", tuple(sorted(self.widths)))
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not (value is None and name.startswith("max")) and (type(value) is not int or value < least):
                raise InputError(f"Supports.{name} must be an integer of at least {least}; got {value!r:.60}")
        if self.one_adapter and self.max_slots == 0:
            raise InputError("Supports.one_adapter needs a slot, but max_slots is 0")
        if not isinstance(self.excludes, Mapping):
            raise InputError("Supports.excludes must map each reason to a condition")
        for reason, condition in self.excludes.items():
            if not isinstance(reason, str) or not reason or not isinstance(condition, Mapping) or not condition:
                raise InputError("Supports.excludes must map each reason to a condition")
            check_condition(condition, repr(reason), "Supports.excludes")

    @classmethod
    def everything(cls) -> "Supports":
        """No limits, and every opt-in but CUDA graphs."""
        lists: dict[str, Any] = {FIELDS[name].supports: tuple(FIELDS[name].choices) for name in LISTED}
        flags: dict[str, Any] = dict.fromkeys(
            (*FLAGS, "shared_expert", "sharded_adapters", "activation_parameters"), True
        )
        return cls(**lists, **flags)

    def in_backward(self) -> "Supports":
        """Without the opt-ins that only a forward pass has."""
        off: dict[str, Any] = {name: False for name in (*FORWARD_ONLY, "sharded_adapters") if name in vars(self)}
        rules = ("none",) if "none" in self.input_quantizations else self.input_quantizations
        return replace(self, **off, cuda_graphs=False, input_quantizations=rules)

    def narrowed(self, limits: Mapping[str, Any]) -> "Supports":
        """With those fields replaced. They may come from a file."""
        try:
            return replace(self, **limits)
        except TypeError as error:
            raise InputError(f"a result's limits are malformed: {error}") from None

    def refusal(self, case: Case) -> str | None:
        """Why the target does not take `case`, or None if it does."""
        if case.stage != self.stage:
            return f"the case is for {describe_stage(case.stage)}, and the target is {describe_stage(self.stage)}"
        unused = unused_fields(case.stage)
        for name in LISTED:
            if name not in unused and (value := getattr(case, name)) not in getattr(self, FIELDS[name].supports):
                reason = _REFUSALS.get(name, "{} is not supported").format(value)
                return f"{reason} (see Supports.{FIELDS[name].supports})"
        if case.storage.has_groups and case.group_size not in self.group_sizes:
            return f"a group size of {case.group_size} is not supported (see Supports.group_sizes)"
        has_one_adapter = (case.slots, case.disabled, case.assignment) == (1, (), "single")
        if self.one_adapter and "ranks" not in unused and not has_one_adapter:
            return "the target takes one adapter, on every token"
        split = case.split or _ONE_RANK
        needs = {name: getattr(case, name) for name in (*FLAGS, "activation_parameters")}
        needs |= {"shared_expert": case.shared_intermediate, "sharded_adapters": split.sharded_adapters}
        needs |= {"expert_map": case.has_expert_map, "shared_a": case.shared_a and not case.adapters}
        for name, needed in needs.items():
            if needed and not getattr(self, name):
                return f"{name} is not supported (see Supports.{name})"
        for name, size, multiple in (
            ("H", case.hidden * ("hidden" not in unused), self.hidden_multiple),
            ("I", case.intermediate // case.tp * ("intermediate" not in unused), self.intermediate_multiple),
            ("I", case.shared_intermediate // case.tp, self.intermediate_multiple),
        ):
            if size % multiple:
                return f"{name} must be a multiple of {multiple}"
            if size and self.widths and size not in self.widths:
                return f"{name} must be one of the widths that the target lists"
        for name, size, limit in (
            ("experts", case.experts, self.max_experts),
            ("slots", case.slots, self.max_slots),
            ("rank", case.rank, self.max_rank),
        ):
            if limit is not None and size > limit + case.past_limit:
                return f"the limit on {name} is {limit}"
        return next((reason for reason, condition in self.excludes.items() if holds(condition, case)), None)
