"""The grouped matmul: one block of an expert's pairs against one tile of its outputs.

It computes the transpose, W·vᵀ. Hopper takes the left operand from registers, where MXFP4 is decoded, and
wants 64 rows of it, which weights always have; the right operand may be as narrow as a handful of tokens.
"""

import triton
import triton.language as tl

from moecheck.optimized.kernels.epilogue import finish
from moecheck.optimized.kernels.mxfp4 import decode_tile


@triton.jit
def weight_tile(
    matrix: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    if matrix.scales is None:
        depth = start + tl.arange(0, DEPTH)
        if matrix.row_stride is None:
            at = (expert * N + outputs)[:, None] * K + depth[None, :]
        else:
            at = (expert * matrix.expert_stride + outputs.to(tl.int64) * matrix.row_stride)[:, None] + depth[None, :]
        tile = tl.load(matrix.weight + at, (outputs < N)[:, None] & (depth < K)[None, :], 0.0)
        if tile.dtype == tl.float8e4nv and tl.bfloat16 == DTYPE:
            tile = tile.to(tl.float32)  # Triton 3.6 would convert them with an instruction that sm_89 lacks
        tile = tile.to(DTYPE)
    else:
        tl.static_assert(DEPTH == 128)
        first = (expert * tl.cdiv(K, 128) + start // 128) * N
        at = outputs[:, None] * 16 + tl.arange(0, 16)[None, :]
        words = tl.load(matrix.weight + first * 16 + at, (outputs < N)[:, None], 0)
        tile = decode_tile(words, tl.load(matrix.scales + first + outputs, outputs < N, 0), DTYPE, PTX)
    return tile


@triton.jit
def _accumulate(
    acc: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    block_scales: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    row_scales: tl.tensor,
    FP8_ROWS: tl.constexpr,
) -> tl.tensor:
    """FP8 steps are summed by themselves and then added, since their scales differ and their sums keep 13 bits."""
    if block_scales is None and not FP8_ROWS:
        acc = tl.dot(tile, rows, acc, input_precision="ieee")
    else:
        step = tl.dot(tile, rows, input_precision="ieee")
        if block_scales is not None:
            step *= tl.load(block_scales + at, inside, 0.0)[:, None]
        if FP8_ROWS:
            step *= row_scales[None, :]
        acc += step
    return acc


@triton.jit(do_not_specialize=["P", "k", "E", "L"])
def project_kernel(
    v: tl.tensor,  # [T, K] for gate and up; [P, K] for down, with P = T·k pairs
    v_scales: tl.tensor,  # [rows of v, steps or 1] if v is FP8, else None
    first: tl.tuple,  # a packing.Matrix: gate, an ungated up, or down
    second: tl.tuple,  # up, or None
    input_weights: tl.tensor,  # [P]: routing weights that scale v; else None
    out: tl.tensor,  # [P, N]
    sorted_ids: tl.tensor,  # [blocks · PAIRS]
    block_experts: tl.tensor,  # [blocks]
    shrunk: tl.tensor,  # [P, R] for each matrix, side by side; None without adapters
    token_slot: tl.tensor,  # [T]
    slot_enabled: tl.tensor,  # [L]
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    parameters: tl.tuple,  # of the activation
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    GROUPED: tl.constexpr,  # whether v has a scale for each step, or one for the row
    PTX: tl.constexpr,
) -> None:
    # Neighbouring programs share a block of pairs, and the next few share its expert: both stay in L2.
    tiles = tl.cdiv(N, OUTPUTS)
    block = tl.program_id(0) // tiles
    expert = tl.load(block_experts + block).to(tl.int64)
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + block * PAIRS + tl.arange(0, PAIRS))
    outputs = tl.program_id(0) % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    DTYPE: tl.constexpr = v.dtype.element_ty

    FP8_ROWS: tl.constexpr = v_scales is not None
    row = (pairs if ACTIVATION is None else pairs // k).to(tl.int64)
    v_rows = v + row[None, :] * K
    acc = tl.zeros((OUTPUTS, PAIRS), tl.float32)
    up = tl.zeros((OUTPUTS, PAIRS), tl.float32)
    steps = tl.cdiv(K, DEPTH)
    for start in range(0, K, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        rows = tl.load(v_rows + depth[:, None], (pairs < P)[None, :] & (depth < K)[:, None], 0.0)
        scales = 1.0
        if FP8_ROWS:
            scales = tl.load(v_scales + (row * steps + start // DEPTH if GROUPED else row), pairs < P, 0.0)
        at = (expert * steps + start // DEPTH) * N + outputs
        tile = weight_tile(first, expert, outputs, start, N, K, DEPTH, DTYPE, PTX)
        acc = _accumulate(acc, tile, rows, first.block_scales, at, outputs < N, scales, FP8_ROWS)
        if GATED:
            tile = weight_tile(second, expert, outputs, start, N, K, DEPTH, DTYPE, PTX)
            up = _accumulate(up, tile, rows, second.block_scales, at, outputs < N, scales, FP8_ROWS)
    finish(
        acc,
        up,
        first,
        second,
        input_weights,
        out,
        shrunk,
        token_slot,
        slot_enabled,
        expert,
        pairs,
        outputs,
        (P, k, E, L, N, R),
        parameters,
        ACTIVATION,
        GATED,
        RANKS,
    )
