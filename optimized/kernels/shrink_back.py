"""Back through an adapter's B: d·B for each block of pairs that share a slot and an expert."""

import triton
import triton.language as tl


@triton.jit
def _through_b(
    acc: tl.tensor,  # [pairs, ranks]
    d_rows: tl.tensor,  # [pairs]: where each pair's row of the gradient starts
    has_pair: tl.tensor,
    b: tl.tensor,  # [N, R]
    ranks: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    for start in range(0, N, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        d = tl.load(d_rows[:, None] + rows[None, :], has_pair[:, None] & (rows < N)[None, :], 0.0)
        tile = tl.load(b + rows[:, None] * R + ranks[None, :], (rows < N)[:, None] & (ranks < R)[None, :], 0.0)
        acc = tl.dot(d, tile, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["P", "pairs_per_row", "E", "blocks"])
def shrink_back_kernel(
    d_first: tl.tensor,  # [P / pairs_per_row, N]: the gradient of gate, of an ungated up, or of down
    d_second: tl.tensor,  # that of up, or None
    first_b: tl.tensor,  # [L, E, N, R]
    second_b: tl.tensor,
    out: tl.tensor,  # [P, R], or [P, 2R] with SIDE_BY_SIDE; rows of base tokens stay unwritten
    sorted_ids: tl.tensor,  # [L, blocks · PAIRS]
    block_experts: tl.tensor,  # [L, blocks]
    P: tl.tensor,
    pairs_per_row: tl.tensor,
    E: tl.tensor,
    blocks: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    SIDE_BY_SIDE: tl.constexpr,  # whether gate and up each have an A. With one for both, their products add
    PAIRS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(R, RANKS)
    slot = tl.program_id(1).to(tl.int64)
    block = slot * blocks + tl.program_id(0) // tiles
    expert = tl.load(block_experts + block)
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + block * PAIRS + tl.arange(0, PAIRS))
    ranks = tl.program_id(0) % tiles * RANKS + tl.arange(0, RANKS)
    starts, b_start = (pairs // pairs_per_row).to(tl.int64) * N, (slot * E + expert) * N * R
    out_at = out + pairs.to(tl.int64)[:, None] * (2 * R if SIDE_BY_SIDE else R) + ranks[None, :]
    inside = (pairs < P)[:, None] & (ranks < R)[None, :]

    acc = tl.zeros((PAIRS, RANKS), tl.float32)
    acc = _through_b(acc, d_first + starts, pairs < P, first_b + b_start, ranks, N, R, DEPTH)
    if SIDE_BY_SIDE:
        tl.store(out_at, acc, inside)
        out_at += R
        acc = tl.zeros((PAIRS, RANKS), tl.float32)
    if d_second is not None:
        acc = _through_b(acc, d_second + starts, pairs < P, second_b + b_start, ranks, N, R, DEPTH)
    tl.store(out_at, acc, inside)
