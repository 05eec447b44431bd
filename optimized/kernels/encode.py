"""Quantizing inputs by an `InputQuantization`, in float32 and with IEEE division, so that every card gives one code.

Codes are rounded with integer and float32 arithmetic alone: no card needs instructions for their format.
"""

import triton
import triton.language as tl

from moecheck.optimized.kernels.align import local_experts

_EXPONENT = tl.constexpr(0x7F800000)  # of a float32


@triton.jit
def _power_of_two(size: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """The one at or below `size`, once `carry` is added to its 23 bits of mantissa."""
    return ((size.to(tl.int32, bitcast=True) + carry) & _EXPONENT).to(tl.float32, bitcast=True)


@triton.jit
def _nearest(
    values: tl.tensor,
    LOWEST: tl.constexpr,
    LARGEST: tl.constexpr,
    LEAST_NORMAL: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
) -> tl.tensor:
    """`Codes.nearest`. A sum with a large number keeps only the bits that a code has, and ties go to even."""
    # Comparisons, since a GPU's minimum would turn NaN into a code.
    values = tl.where(values > LARGEST, LARGEST, tl.where(values < LOWEST, LOWEST, values))
    large = _power_of_two(tl.maximum(tl.abs(values), LEAST_NORMAL), 0) * (3 << (22 - MANTISSA_BITS))
    return (values + large) - large


@triton.jit
def _load_rows(
    v: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    count: tl.tensor,
    repeats: tl.tensor,
    K: tl.tensor,
) -> tl.tensor:
    values = tl.load(v + (rows // repeats)[:, None] * K + columns, inside, 0.0).to(tl.float32)
    if weights is not None:
        values *= tl.load(weights + rows, rows < count, 0.0).to(tl.float32)[:, None]
    return values


@triton.jit
def _amax(values: tl.tensor) -> tl.tensor:
    """Of each row. A NaN has no say, and stays a NaN among the codes."""
    return tl.max(tl.where(tl.abs(values) > 0, tl.abs(values), 0.0), 1)


@triton.jit(do_not_specialize=["count", "repeats", "rows_per_token", "E"])
def amax_kernel(
    v: tl.tensor,  # [count / repeats, K]
    weights: tl.tensor,  # [count]: routing weights that scale v; else None
    padding: tl.tensor,  # [count / rows_per_token] or None
    topk_ids: tl.tensor,  # [count] if only the rows of local pairs were written; else None
    expert_map: tl.tensor,  # [E] or None
    out: tl.tensor,  # [count]: each row's largest magnitude, or zero if it has no say in a scale
    count: tl.tensor,
    repeats: tl.tensor,
    rows_per_token: tl.tensor,
    E: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_real = rows < count
    if padding is not None:
        is_real &= tl.load(padding + rows // rows_per_token, rows < count, 0) == 0
    if topk_ids is not None:
        is_real &= local_experts(topk_ids, expert_map, rows, rows < count, E) >= 0
    amax = tl.zeros((ROWS,), tl.float32)
    for start in range(0, K, WIDTH):
        columns = start + tl.arange(0, WIDTH)[None, :]
        inside = is_real[:, None] & (columns < K)
        amax = tl.maximum(amax, _amax(_load_rows(v, weights, rows, columns, inside, count, repeats, K)))
    tl.store(out + rows, amax, rows < count)


@triton.jit(do_not_specialize=["count", "repeats", "groups"])
def encode_kernel(
    v: tl.tensor,  # [count / repeats, K]
    weights: tl.tensor,  # [count]: routing weights that scale v; else None
    batch_amax: tl.tensor,  # [1] with a dynamic scale for the whole tensor; else None
    codes: tl.tensor,  # [count, K]
    scales: tl.tensor,  # [count, groups]; None to multiply the codes by their e4m3 scales
    count: tl.tensor,
    repeats: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    K: tl.tensor,
    given_scale: tl.tensor,
    SCALING: tl.constexpr,
    TRUNCATES: tl.constexpr,
    LOWEST: tl.constexpr,  # these four are the rule's `Codes`
    LARGEST: tl.constexpr,
    LEAST_NORMAL: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes GROUPS groups, of one row or of several, WIDTH inputs of each at a time."""
    mine = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    rows, first = mine // groups, (mine % groups * group)[:, None]
    stop = tl.where((rows < count)[:, None], tl.minimum(first + group, K), 0)
    ones = tl.full((GROUPS,), 1.0, tl.float32)

    amax = tl.zeros((GROUPS,), tl.float32)
    if SCALING == "tensor":
        amax += tl.load(batch_amax)
    elif SCALING != "static":
        for start in range(0, group, WIDTH):
            columns = first + start + tl.arange(0, WIDTH)[None, :]
            amax = tl.maximum(amax, _amax(_load_rows(v, weights, rows, columns, columns < stop, count, repeats, K)))

    scale = tl.div_rn(amax, LARGEST * ones)
    if SCALING == "static":
        scale = given_scale * ones
    elif SCALING == "e4m3":
        e4m3_scale = _nearest(tl.div_rn(scale, given_scale * ones), -448.0, 448.0, 0.015625, 3)
        scale = e4m3_scale * given_scale
    elif SCALING == "ceil":
        scale = _power_of_two(scale, (1 << 23) - 1)
    elif SCALING == "floor":
        scale = tl.div_rn(_power_of_two(amax, 0), _power_of_two(LARGEST * ones, 0))
    elif SCALING == "even":
        scale = tl.div_rn(_power_of_two(amax, 1 << (22 - MANTISSA_BITS)), _power_of_two(LARGEST * ones, 0))
    if scales is not None:
        tl.store(scales + mine, scale, rows < count)

    divisor = tl.broadcast_to(tl.where(scale == 0, 1.0, scale)[:, None], (GROUPS, WIDTH))
    for start in range(0, group, WIDTH):
        columns = first + start + tl.arange(0, WIDTH)[None, :]
        scaled = tl.div_rn(_load_rows(v, weights, rows, columns, columns < stop, count, repeats, K), divisor)
        if TRUNCATES:
            scaled = tl.where(scaled < 0, tl.ceil(scaled), tl.floor(scaled))
        rounded = _nearest(scaled, LOWEST, LARGEST, LEAST_NORMAL, MANTISSA_BITS)
        if scales is None:
            rounded *= e4m3_scale[:, None]
        tl.store(codes + rows[:, None] * K + columns, rounded, columns < stop)
