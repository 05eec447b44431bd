"""The gradient of an A or a B: for each slot and expert, the sum over its pairs of wideᵀ·low.

One program adds a group's pairs in ascending order, so there are no atomics, and every call gives the same bits.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pairs_per_row"])
def factor_gradient_kernel(
    wide: tl.tensor,  # [P / pairs_per_row, N]
    low: tl.tensor,  # [P, R], rows `low_stride` apart
    weights: tl.tensor,  # [P]: routing weights that scale `low`; else None
    order: tl.tensor,  # [P]: the pairs, by group
    starts: tl.tensor,  # [groups + 1]: where each group begins in `order`
    listed: tl.tensor,  # the groups to work on, or None for all
    out: tl.tensor,  # [groups, N, R] or [groups, R, N], by the strides given
    pairs_per_row: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    low_stride: tl.tensor,
    column_stride: tl.tensor,
    rank_stride: tl.tensor,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    # Neighbouring programs share a group, whose rows of `low` then stay in L2.
    rank_tiles = tl.cdiv(R, RANKS)
    tiles = tl.cdiv(N, COLUMNS) * rank_tiles
    group, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if listed is not None:
        group = tl.load(listed + group)
    columns = tile // rank_tiles * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tile % rank_tiles * RANKS + tl.arange(0, RANKS)
    end = tl.load(starts + group + 1)
    acc = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(tl.load(starts + group), end, PAIRS):
        places = start + tl.arange(0, PAIRS)
        has_pair = places < end
        pairs = tl.load(order + places, has_pair, 0)
        wide_at = (pairs // pairs_per_row).to(tl.int64)[None, :] * N + columns[:, None]
        left = tl.load(wide + wide_at, has_pair[None, :] & (columns < N)[:, None], 0.0)
        low_at = pairs.to(tl.int64)[:, None] * low_stride + ranks[None, :]
        right = tl.load(low + low_at, has_pair[:, None] & (ranks < R)[None, :], 0.0)
        if weights is not None:
            right = (right.to(tl.float32) * tl.load(weights + pairs, has_pair, 0.0)[:, None]).to(left.dtype)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    at = group.to(tl.int64) * N * R + columns[:, None] * column_stride + ranks[None, :] * rank_stride
    tl.store(out + at, acc, (columns < N)[:, None] & (ranks < R)[None, :])
