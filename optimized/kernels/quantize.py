"""Rounding activations to FP8, with a scale that makes the largest of each group 448."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def quantize_kernel(
    v: tl.tensor,  # [count, K]
    out: tl.tensor,  # [count, K]
    scales: tl.tensor,  # [count, groups]
    count: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at, inside = rows[:, None] * K + columns[None, :], (rows < count)[:, None] & (columns < K)[None, :]
    values = tl.load(v + at, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1) / 448, 1e-30)
    tl.store(out + at, (values / scale[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + rows * tl.num_programs(1) + tl.program_id(1), scale, rows < count)
