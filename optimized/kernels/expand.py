"""The second half of an adapter by itself, for a base matmul that is not ours: out += shrunk·Bᵀ."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["P", "E", "blocks"])
def expand_kernel(
    shrunk: tl.tensor,  # [P, R], rows `shrunk_stride` apart
    lora_b: tl.tensor,  # [L, E, N, R]
    weights: tl.tensor,  # [P]: routing weights that scale the term; else None
    out: tl.tensor,  # [P, N], with the strides given
    sorted_ids: tl.tensor,  # [L, blocks · PAIRS]
    block_experts: tl.tensor,  # [L, blocks]
    P: tl.tensor,
    E: tl.tensor,
    blocks: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    shrunk_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(N, OUTPUTS)
    slot = tl.program_id(1).to(tl.int64)
    block = slot * blocks + tl.program_id(0) // tiles
    expert = tl.load(block_experts + block)
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + block * PAIRS + tl.arange(0, PAIRS)).to(tl.int64)
    outputs = tl.program_id(0) % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    b_rows = lora_b + ((slot * E + expert) * N + outputs)[None, :] * R
    term = tl.zeros((PAIRS, OUTPUTS), tl.float32)
    for start in range(0, R, RANKS):
        ranks = start + tl.arange(0, RANKS)
        at = pairs[:, None] * shrunk_stride + ranks[None, :]
        rows = tl.load(shrunk + at, (pairs < P)[:, None] & (ranks < R)[None, :], 0.0)
        b = tl.load(b_rows + ranks[:, None], (outputs < N)[None, :] & (ranks < R)[:, None], 0.0)
        term = tl.dot(rows, b, term, input_precision="ieee")
    if weights is not None:
        term *= tl.load(weights + pairs, pairs < P, 0.0)[:, None]
    places = out + pairs[:, None] * row_stride + outputs[None, :] * column_stride
    inside = (pairs < P)[:, None] & (outputs < N)[None, :]
    tl.store(places, tl.load(places, inside, 0.0).to(tl.float32) + term, inside)
