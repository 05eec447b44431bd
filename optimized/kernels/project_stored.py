"""The grouped matmul of project.py for weights of any format, and inputs quantized by any rule. It is not tuned.

Only values that are exact in the dtype of x go to the tensor cores. A step along K never crosses the end of a group,
of the weights or of the inputs, so both scales multiply its sum in float32, and nothing is rounded.
"""

import triton
import triton.language as tl

from moecheck.optimized.kernels.epilogue import finish


@triton.jit
def load_scales(matrix: tl.tuple, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    scales = tl.load(places, inside, 0)
    if matrix.scale_values is not None:
        scales = tl.load(matrix.scale_values + scales.to(tl.int32))
    return scales.to(tl.float32)


@triton.jit
def _step(
    matrix: tl.tuple,
    rows: tl.tensor,  # [depth, pairs], with zeros past the step's end
    weight_rows: tl.tensor,  # [outputs], among those of all experts
    has_row: tl.tensor,  # [outputs]
    start: tl.tensor,
    depth: tl.tensor,
    in_step: tl.tensor,  # [depth]
    K: tl.tensor,
) -> tl.tensor:
    """One step's share of W·vᵀ, with the weights' scales."""
    inside = has_row[:, None] & in_step[None, :]
    first_group = weight_rows * ((K + matrix.group - 1) // matrix.group)
    if matrix.nibble_values is not None:
        stored = tl.load(matrix.weight + weight_rows[:, None] * (K // 2) + (depth >> 1)[None, :], inside, 0)
        entries = 2 * stored.to(tl.int32) + (depth & 1)[None, :]
        tile = tl.load(matrix.nibble_values + entries)
    else:
        tile = tl.load(matrix.weight + weight_rows[:, None] * K + depth[None, :], inside, 0)
        if matrix.byte_values is not None:
            tile = tl.load(matrix.byte_values + tile.to(tl.int32))
    if matrix.zeros is not None:
        tile -= tl.load(matrix.zeros + first_group + start // matrix.group, has_row, 0).to(tl.float32)[:, None]
    if matrix.exact_scales is not None:
        tile *= load_scales(matrix, matrix.exact_scales + first_group[:, None] + depth[None, :] // matrix.group, inside)

    total = tl.zeros((tile.shape[0], rows.shape[1]), tl.float32)
    if matrix.nibble_remainders is not None:
        for part in tl.static_range(2):  # the smallest first: tensor cores cut each product to the running sum's bits
            total = tl.dot(tl.load(matrix.nibble_remainders + 512 * part + entries).to(rows.dtype), rows, total)
    total = tl.dot(tile.to(rows.dtype), rows, total, input_precision="ieee")
    if matrix.scales is not None:
        total *= load_scales(matrix, matrix.scales + first_group + start // matrix.group, has_row)[:, None]
    return total


@triton.jit(do_not_specialize=["P", "k", "E", "L", "pairs_per_row"])
def project_stored_kernel(
    v: tl.tensor,  # [P / pairs_per_row, K]: inputs, or their codes
    v_scales: tl.tensor,  # [rows of v, ⌈K / v_group⌉] for codes; else None
    first: tl.tuple,  # a stored.StoredMatrix. From here to R, all is as in `project_kernel`
    second: tl.tuple,
    input_weights: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    block_experts: tl.tensor,
    shrunk: tl.tensor,
    token_slot: tl.tensor,
    slot_enabled: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    pairs_per_row: tl.tensor,
    v_group: tl.tensor,
    span: tl.tensor,  # scales and zero points change only at its multiples
    parameters: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(N, OUTPUTS)
    block = tl.program_id(0) // tiles
    expert = tl.load(block_experts + block).to(tl.int64)
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + block * PAIRS + tl.arange(0, PAIRS))
    outputs = tl.program_id(0) % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows, has_row, has_pair = expert * N + outputs, outputs < N, pairs < P

    row = (pairs // pairs_per_row).to(tl.int64)
    v_rows = v + row[None, :] * K
    acc = tl.zeros((OUTPUTS, PAIRS), tl.float32)
    up = tl.zeros((OUTPUTS, PAIRS), tl.float32)
    for span_start in range(0, K, span):
        stop = tl.minimum(span_start + span, K)
        for start in range(span_start, stop, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            in_step = depth < stop
            rows = tl.load(v_rows + depth[:, None], has_pair[None, :] & in_step[:, None], 0.0)
            scales = 1.0
            if v_scales is not None:
                at = row * ((K + v_group - 1) // v_group) + start // v_group
                scales = tl.load(v_scales + at, has_pair, 0.0)[None, :]
            acc += _step(first, rows, weight_rows, has_row, start, depth, in_step, K) * scales
            if GATED:
                up += _step(second, rows, weight_rows, has_row, start, depth, in_step, K) * scales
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
