"""Back through a projection: the gradient of its input, d·W + (d·B)·A, for one block of an expert's pairs.

It reads the weights that the forward pass reads. Here the sum runs along their rows, each with scales of its own, so a
quantized tile is scaled before it is multiplied.
"""

import triton
import triton.language as tl

from moecheck.optimized.kernels.align import token_slots
from moecheck.optimized.kernels.epilogue import lowest_bit, slots_present
from moecheck.optimized.kernels.project import weight_tile
from moecheck.optimized.kernels.project_stored import load_scales


@triton.jit
def _stored_tile(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, K: tl.tensor) -> tl.tensor:
    """In float32, with all but the scales of whole rows."""
    groups = rows[:, None] * ((K + matrix.group - 1) // matrix.group) + (columns // matrix.group)[None, :]
    if matrix.nibble_values is not None:
        stored = tl.load(matrix.weight + rows[:, None] * (K // 2) + (columns >> 1)[None, :], inside, 0)
        entries = 2 * stored.to(tl.int32) + (columns & 1)[None, :]
        tile = tl.load(matrix.nibble_values + entries)
        if matrix.nibble_remainders is not None:
            tile += tl.load(matrix.nibble_remainders + entries) + tl.load(matrix.nibble_remainders + 512 + entries)
    else:
        tile = tl.load(matrix.weight + rows[:, None] * K + columns[None, :], inside, 0)
        if matrix.byte_values is not None:
            tile = tl.load(matrix.byte_values + tile.to(tl.int32))
    if matrix.zeros is not None:
        tile -= tl.load(matrix.zeros + groups, inside, 0).to(tl.float32)
    if matrix.exact_scales is not None:
        tile *= load_scales(matrix, matrix.exact_scales + groups, inside)
    if matrix.scales is not None:
        tile *= load_scales(matrix, matrix.scales + groups, inside)
    return tile


@triton.jit
def _through_weight(
    acc: tl.tensor,  # [pairs, columns]
    d_rows: tl.tensor,  # [pairs]: where each pair's row of the gradient starts
    has_pair: tl.tensor,
    matrix: tl.tuple,
    expert: tl.tensor,
    first_column: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    DEPTH: tl.constexpr,
    STORED: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    COLUMNS: tl.constexpr = acc.shape[1]
    DTYPE: tl.constexpr = d_rows.dtype.element_ty
    columns = first_column + tl.arange(0, COLUMNS)
    for start in range(0, N, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        d = tl.load(d_rows[:, None] + rows[None, :], has_pair[:, None] & (rows < N)[None, :], 0.0)
        if STORED:
            tile = _stored_tile(matrix, expert * N + rows, columns, (rows < N)[:, None] & (columns < K)[None, :], K)
        else:
            tile = weight_tile(matrix, expert, rows, first_column, N, K, COLUMNS, DTYPE, PTX)
        if matrix.row_scales is not None:
            tile = tile.to(tl.float32) * tl.load(matrix.row_scales + expert * N + rows, rows < N, 0.0)[:, None]
        acc = tl.dot(d, tile.to(DTYPE), acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["P", "k", "E", "L", "pairs_per_row"])
def project_back_kernel(
    d_first: tl.tensor,  # [P / pairs_per_row, N]: the gradient of gate, of an ungated up, or of down
    d_second: tl.tensor,  # that of up, or None
    first: tl.tuple,  # a packing.Matrix, or with STORED a stored.StoredMatrix
    second: tl.tuple,
    d_shrunk: tl.tensor,  # [P, R]: d·B for each matrix, side by side; None without adapters
    lora_a: tl.tensor,  # [L, E, R, K]
    out: tl.tensor,  # [P, K]
    sorted_ids: tl.tensor,  # [blocks · PAIRS]
    block_experts: tl.tensor,  # [blocks]
    token_slot: tl.tensor,  # [T]
    slot_enabled: tl.tensor,  # [L]
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
    pairs_per_row: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    STORED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    tiles = tl.cdiv(K, COLUMNS)
    block = tl.program_id(0) // tiles
    expert = tl.load(block_experts + block).to(tl.int64)
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + block * PAIRS + tl.arange(0, PAIRS))
    first_column, has_pair = tl.program_id(0) % tiles * COLUMNS, pairs < P
    starts = (pairs // pairs_per_row).to(tl.int64) * N
    acc = tl.zeros((PAIRS, COLUMNS), tl.float32)
    acc = _through_weight(acc, d_first + starts, has_pair, first, expert, first_column, N, K, DEPTH, STORED, PTX)
    if d_second is not None:
        acc = _through_weight(acc, d_second + starts, has_pair, second, expert, first_column, N, K, DEPTH, STORED, PTX)

    columns = first_column + tl.arange(0, COLUMNS)
    if d_shrunk is not None:  # as in the forward pass, a few more steps for each adapter in the block
        slots = token_slots(token_slot, slot_enabled, pairs // k, has_pair, L)
        waiting, count = slots_present(slots)
        for _ in range(count):
            slot = lowest_bit(waiting)
            waiting &= waiting - 1
            for first_rank in range(0, R, RANKS):
                ranks = first_rank + tl.arange(0, RANKS)
                mine = (slots == slot)[:, None] & (ranks < R)[None, :]
                low_rank = tl.load(d_shrunk + pairs.to(tl.int64)[:, None] * R + ranks[None, :], mine, 0.0)
                a_at = ((slot * E + expert) * R + ranks)[:, None] * K + columns[None, :]
                a = tl.load(lora_a + a_at, (ranks < R)[:, None] & (columns < K)[None, :], 0.0)
                acc = tl.dot(low_rank, a, acc, input_precision="ieee")
    tl.store(out + pairs.to(tl.int64)[:, None] * K + columns[None, :], acc, has_pair[:, None] & (columns < K)[None, :])
