"""A precision contract: where a target rounds. The oracle allows those roundings and no others."""

from collections.abc import Collection
from dataclasses import dataclass

from moecheck.core.case import DTYPES
from moecheck.core.errors import InputError

# Where some sane kernel rounds, and so where a target that says nothing may.
USUAL_PLACES = {
    "product": "v·Wᵀ",
    "bias": "that, with the bias added",
    "shrink": "v·Aᵀ",
    "expand": "the adapter's term, (v·Aᵀ)·Bᵀ",
    "gate_up": "the finished gate and up projections",
    "activation": "each step inside the activation",
    "hidden": "the activation's result",
    "down": "the finished down projection",
    "routing_weight": "the routing weight",
    "weighted": "an expert's output times its routing weight",
    "partial_sum": "each partial sum over a token's experts",
}
# These hide much more, so a target must ask for them.
UNUSUAL_PLACES = {
    "weight": "a quantized weight times its scale",
    "merged_weight": "W + B·A, which is then used in place of the adapter",
}


@dataclass(frozen=True)
class Precision:
    """Matmuls accumulate in float32, the output has the dtype of `x`, and all else is float32 unless listed."""

    rounds: Collection[str] = frozenset(USUAL_PLACES)
    intermediates: str | None = None  # the dtype that those places round to; None for the dtype of `x`
    tf32: bool = False  # float32 operands go through tensor cores
    fp8_span: int = 128  # how many FP8 products are summed on the tensor cores before float32 takes over

    def __post_init__(self) -> None:
        known = USUAL_PLACES | UNUSUAL_PLACES
        if isinstance(self.rounds, str) or not set(self.rounds) <= set(known):
            raise InputError(f"rounds must be a set of places among {', '.join(known)}; got {self.rounds!r}")
        if self.intermediates is not None and self.intermediates not in DTYPES:
            raise InputError(f"intermediates must be None or one of {', '.join(DTYPES)}; got {self.intermediates!r}")
        if self.fp8_span < 1:
            raise InputError(f"fp8_span must be at least 1; got {self.fp8_span}")
        object.__setattr__(self, "rounds", frozenset(self.rounds))
