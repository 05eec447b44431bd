"""A precision contract: where a target rounds. The oracle allows those roundings and no others."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from moecheck.core.case import DTYPES
from moecheck.core.errors import InputError

# Where some sane kernel rounds, and so where a target that says nothing may.
USUAL_PLACES = {
    "split_k": "a matmul's sums over slices of K, and the running sum of those",
    "decoded": "an INT4, INT8, NVFP4 or NF4 weight times its scales, and a quantized input times its own",
    "product": "v·Wᵀ",
    "bias": "that, with the bias added",
    "shrink": "v·Aᵀ",
    "expand": "the adapter's term, (v·Aᵀ)·Bᵀ",
    "gate_up": "the finished gate and up projections",
    "activation": "each step inside the activation",
    "tanh_sigmoid": "the tanh of a sigmoid that is computed as (1 + tanh(x/2))/2",
    "approximate_tanh": "that tanh, to the 11 bits of the hardware's instruction, whatever the dtype",
    "hidden": "the activation's result",
    "down": "the finished down projection",
    "routing_weight": "the routing weight",
    "weighted": "an expert's output times its routing weight",
    "partial_sum": "each partial sum over a token's experts",
}
# These hide much more, so a target must ask for them.
UNUSUAL_PLACES = {
    "weight": "a quantized weight of any format times its scale",
    "merged_weight": "W + B·A, which is then used in place of the adapter",
    "gradient_sum": "a weight's gradient after each pair is added to it, as by 16-bit atomics",
    "input_scaling": "the scale of a quantized input, and the input divided by it",
}


@dataclass(frozen=True)
class Precision:
    """Matmuls accumulate in float32, the output has the dtype of `x`, and all else is float32 unless listed."""

    rounds: Collection[str] = frozenset(USUAL_PLACES)
    intermediates: str | None = None  # the dtype that those places round to; None for the dtype of `x`
    tf32: bool = False  # float32 operands go through tensor cores
    fp8_span: int = 128  # how many FP8 products are summed on the tensor cores before float32 takes over
    backward: Collection[str] = frozenset()  # more places, at which only the backward pass rounds
    fp8_group_span: int | None = None  # in place of `fp8_span`, for inputs that have a scale for each group

    def __post_init__(self) -> None:
        known = USUAL_PLACES | UNUSUAL_PLACES
        for name in ("rounds", "backward"):
            if isinstance(places := getattr(self, name), str) or not set(places) <= set(known):
                raise InputError(f"{name} must be a set of places among {', '.join(known)}; got {places!r}")
            object.__setattr__(self, name, frozenset(places))
        if self.intermediates is not None and self.intermediates not in DTYPES:
            raise InputError(f"intermediates must be None or one of {', '.join(DTYPES)}; got {self.intermediates!r}")
        for name, span in (("fp8_span", self.fp8_span), ("fp8_group_span", self.fp8_span_in_groups)):
            if span < 1:
                raise InputError(f"{name} must be at least 1; got {span}")

    @property
    def fp8_span_in_groups(self) -> int:
        return self.fp8_span if self.fp8_group_span is None else self.fp8_group_span

    @property
    def in_backward(self) -> "Precision":
        return replace(self, rounds={*self.rounds, *self.backward}, backward=())

    def to_dict(self) -> dict[str, Any]:
        found = asdict(self) | {"rounds": sorted(self.rounds), "backward": sorted(self.backward)}
        return {name: value for name, value in found.items() if name not in ("backward", "fp8_group_span") or value}

    @classmethod
    def from_dict(cls, data: Any) -> "Precision":
        try:
            return cls(**data)
        except TypeError as error:
            raise InputError(f"the precision contract is malformed: {error}") from None

    def looser_than(self, other: "Precision") -> list[str]:
        """Each way in which this contract allows an error that `other` does not."""
        ways = []
        if places := _in_order(set(self.rounds) - set(other.rounds)):
            ways.append(f"rounds at {', '.join(places)} too")
        if places := _in_order(set(self.backward) - set(other.in_backward.rounds)):
            ways.append(f"its backward pass rounds at {', '.join(places)} too")
        # Without `intermediates` the places round to the dtype of x, which may be any of the three.
        if self.intermediates != other.intermediates and self.intermediates != "float32":
            if other.intermediates != "bfloat16":
                ways.append(f"intermediates in {self.intermediates or 'the dtype of x'}")
        if self.tf32 and not other.tf32:
            ways.append("TF32 matmuls")
        if self.fp8_span > other.fp8_span:
            ways.append(f"FP8 sums of {self.fp8_span} products")
        elif self.fp8_span_in_groups > other.fp8_span_in_groups:
            ways.append(f"FP8 sums of {self.fp8_span_in_groups} products of inputs in groups")
        return ways

    def __str__(self) -> str:
        default = Precision()
        if self == default:
            return "the default, which allows rounding at every usual place"
        added = _in_order(set(self.rounds) - set(USUAL_PLACES))
        omitted = _in_order(set(USUAL_PLACES) - set(self.rounds))
        if not self.rounds:
            parts = ["rounds only its output"]
        elif len(omitted) + len(added) < len(self.rounds):
            parts = ["rounds at every usual place"]
            if omitted:
                parts[0] += f" but {', '.join(omitted)}"
            if added:
                parts[0] += f", and at {', '.join(added)}"
        else:
            parts = [f"rounds at {', '.join(_in_order(self.rounds))}"]
        if self.backward:
            parts.append(f"its backward pass at {', '.join(_in_order(self.backward))} too")
        if self.intermediates:
            parts.append(f"intermediates in {self.intermediates}")
        if self.tf32:
            parts.append("TF32 matmuls")
        if self.fp8_span != default.fp8_span:
            parts.append(f"FP8 sums of {self.fp8_span} products")
        if self.fp8_group_span:
            parts.append(f"FP8 sums of {self.fp8_group_span} products of inputs in groups")
        return "; ".join(parts)


def _in_order(places: Collection[str]) -> list[str]:
    return [place for place in USUAL_PLACES | UNUSUAL_PLACES if place in places]
