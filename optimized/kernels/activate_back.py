"""Back through the activation and the routing weight.

That weight's gradient is g·down for the output's gradient g. It equals (g·W)·hidden + g·bias, so down is never kept.
"""

import triton
import triton.language as tl

from moecheck.optimized.kernels.activate import activate, slopes


@triton.jit(do_not_specialize=["P"])
def activate_back_kernel(
    d_hidden: tl.tensor,  # [P, I], without the routing weight. It is overwritten with the weighted activation
    gate: tl.tensor,  # [P, I]; an ungated expert's one projection
    up: tl.tensor,  # likewise, or None
    weights: tl.tensor,  # [P]; None if they were applied to the input
    experts: tl.tensor,  # [P]: local, or −1 for a pair whose rows are unwritten
    d_gate: tl.tensor,  # [P, I]
    d_up: tl.tensor,
    d_weights: tl.tensor,  # [P]
    P: tl.tensor,
    I: tl.tensor,
    parameters: tl.tuple,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_local = tl.load(experts + pairs, pairs < P, -1) >= 0
    weight = 1.0
    if weights is not None:
        weight = tl.load(weights + pairs, is_local, 0.0).to(tl.float32)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, I, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        at, inside = pairs[:, None] * I + columns[None, :], is_local[:, None] & (columns < I)[None, :]
        d, first = tl.load(d_hidden + at, inside, 0.0).to(tl.float32), tl.load(gate + at, inside, 0.0).to(tl.float32)
        second = 1.0
        if up is not None:
            second = tl.load(up + at, inside, 0.0).to(tl.float32)
        hidden = activate(first, second, parameters, NAME)
        along_gate, along_up = slopes(first, second, parameters, NAME)
        total += d * hidden
        tl.store(d_hidden + at, hidden * weight, inside)
        tl.store(d_gate + at, d * weight * along_gate, inside)
        if up is not None:
            tl.store(d_up + at, d * weight * along_up, inside)
    if weights is not None:
        tl.store(d_weights + pairs, tl.sum(total, 1), is_local)


@triton.jit(do_not_specialize=["P", "k"])
def add_dots_kernel(
    by_token: tl.tensor,  # [P / k, H]
    table: tl.tensor,  # [E, H] with BY_EXPERT, or else [P, H]
    experts: tl.tensor,  # [P]
    out: tl.tensor,  # [P]: each local pair's dot product of its two rows is added
    P: tl.tensor,
    k: tl.tensor,
    H: tl.tensor,
    BY_EXPERT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.load(experts + pairs, pairs < P, -1).to(tl.int64)
    rows = expert if BY_EXPERT else pairs
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, H, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (expert >= 0)[:, None] & (columns < H)
        of_token = tl.load(by_token + (pairs // k)[:, None] * H + columns, inside, 0.0).to(tl.float32)
        total += of_token * tl.load(table + rows[:, None] * H + columns, inside, 0.0).to(tl.float32)
    tl.store(out + pairs, tl.load(out + pairs, expert >= 0, 0.0) + tl.sum(total, 1), expert >= 0)
