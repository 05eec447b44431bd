"""The activations, in float32, applied to the matmul's accumulators."""

import triton
import triton.language as tl


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """An ungated expert passes its one projection as `gate`, and 1 as `up`."""
    if NAME == "silu":
        hidden = gate * tl.sigmoid(gate) * up
    elif NAME == "relu2":
        hidden = tl.where(gate < 0, 0.0, gate * gate) * up
    elif NAME == "gelu":
        hidden = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    else:
        tl.static_assert(NAME == "swiglu_oai")
        # Comparisons, since a GPU's minimum would turn NaN into the limit.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        hidden = (up + 1) * gate * tl.sigmoid(alpha * gate)
    return hidden
