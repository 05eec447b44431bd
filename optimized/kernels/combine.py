"""The top-k sum, in a fixed order and in float32, so that every call gives the same bits."""

import triton
import triton.language as tl

from moecheck.optimized.kernels.align import local_experts


@triton.jit(do_not_specialize=["T", "E"])
def combine_kernel(
    outputs: tl.tensor,  # [T, k, H]; rows of pairs with no local expert were never written
    topk_ids: tl.tensor,  # [T, k]
    topk_weights: tl.tensor,  # [T, k]; None if they were applied to the input
    shared: tl.tensor,  # [T, H] or None
    expert_map: tl.tensor,  # [E] or None
    out: tl.tensor,  # [T, H]
    T: tl.tensor,
    H: tl.tensor,
    E: tl.tensor,
    k: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(H, COLUMNS)
    tokens = (tl.program_id(0) // tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < H)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(k):
        pairs = tokens * k + choice
        local = local_experts(topk_ids, expert_map, pairs, tokens < T, E) >= 0
        row = tl.load(outputs + pairs[:, None] * H + columns[None, :], local[:, None] & inside, 0.0)
        if topk_weights is None:
            total += row.to(tl.float32)
        else:
            total += row.to(tl.float32) * tl.load(topk_weights + pairs, local, 0.0).to(tl.float32)[:, None]
    if shared is not None:
        at = tokens[:, None] * H + columns[None, :]
        total += tl.load(shared + at, (tokens < T)[:, None] & inside, 0.0).to(tl.float32)
    tl.store(out + tokens[:, None] * H + columns[None, :], total, (tokens < T)[:, None] & inside)
