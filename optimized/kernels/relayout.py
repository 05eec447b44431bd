"""A scaled copy from one layout to another. A tile is wide along the dimension that each side has contiguous."""

import triton
import triton.language as tl


@triton.jit
def relayout_kernel(
    source: tl.tensor,  # [sides, E, N, R]
    out: tl.tensor,  # the same shape
    scale: tl.tensor,
    sizes: tl.tuple,  # E, N, R
    source_strides: tl.tuple,
    out_strides: tl.tuple,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    E, N, R = sizes
    side, column_tiles, row_tiles = tl.program_id(1).to(tl.int64), tl.cdiv(R, COLUMNS), tl.cdiv(N, ROWS)
    tile = tl.program_id(0).to(tl.int64)
    columns = (tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    rows = (tile // column_tiles % row_tiles * ROWS + tl.arange(0, ROWS))[None, :, None]
    experts = (tile // (column_tiles * row_tiles) * EXPERTS + tl.arange(0, EXPERTS))[:, None, None]
    inside = (experts < E) & (rows < N) & (columns < R)
    values = tl.load(source + _offsets(side, experts, rows, columns, source_strides), inside)
    tl.store(out + _offsets(side, experts, rows, columns, out_strides), values.to(tl.float32) * scale, inside)


@triton.jit
def _offsets(side: tl.tensor, experts: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return side * strides[0] + experts * strides[1] + rows * strides[2] + columns * strides[3]
