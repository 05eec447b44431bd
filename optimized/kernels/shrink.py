"""The first half of an adapter: v·Aᵀ for each block of pairs that share a slot and an expert."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["P", "pairs_per_row", "E", "blocks"])
def shrink_kernel(
    v: tl.tensor,  # [P / pairs_per_row, K]
    lora_a: tl.tensor,  # [L, E, R, K]; for gate and up, R spans both
    input_weights: tl.tensor,  # [P]: routing weights that scale v; else None
    out: tl.tensor,  # [P, R]; rows of base tokens stay unwritten
    sorted_ids: tl.tensor,  # [L, blocks · PAIRS]
    block_experts: tl.tensor,  # [L, blocks]
    P: tl.tensor,
    pairs_per_row: tl.tensor,
    E: tl.tensor,
    blocks: tl.tensor,
    R: tl.tensor,
    K: tl.tensor,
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
    v_rows = v + (pairs // pairs_per_row).to(tl.int64)[:, None] * K
    a_rows = lora_a + ((slot * E + expert) * R + ranks)[None, :] * K
    acc = tl.zeros((PAIRS, RANKS), tl.float32)
    for start in range(0, K, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        rows = tl.load(v_rows + depth[None, :], (pairs < P)[:, None] & (depth < K)[None, :], 0.0)
        a = tl.load(a_rows + depth[:, None], (ranks < R)[None, :] & (depth < K)[:, None], 0.0)
        acc = tl.dot(rows, a, acc, input_precision="ieee")
    if input_weights is not None:
        acc *= tl.load(input_weights + pairs, pairs < P, 0.0).to(tl.float32)[:, None]
    inside = (pairs < P)[:, None] & (ranks < R)[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * R + ranks[None, :], acc, inside)
