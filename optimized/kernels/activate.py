"""The activations, in float32, applied to the matmul's accumulators or in a launch of their own."""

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
    elif NAME == "gelu_tanh":  # (1 + tanh(u))/2 is sigmoid(2u)
        hidden = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        tl.static_assert(NAME == "swiglu_oai")
        # Comparisons, since a GPU's minimum would turn NaN into the limit.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        hidden = (up + 1) * gate * tl.sigmoid(alpha * gate)
    return hidden


@triton.jit(do_not_specialize=["count"])
def activate_kernel(
    gate: tl.tensor,  # [count, I], with the strides given; an ungated expert's one projection
    up: tl.tensor,  # likewise, or None
    out: tl.tensor,  # [count, I]
    count: tl.tensor,
    I: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * row_stride + columns * column_stride, (rows < count) & (columns < I)
    second = 1.0
    if up is not None:
        second = tl.load(up + at, inside, 0.0).to(tl.float32)
    hidden = activate(tl.load(gate + at, inside, 0.0).to(tl.float32), second, alpha, limit, NAME)
    tl.store(out + rows * I + columns, hidden, inside)
