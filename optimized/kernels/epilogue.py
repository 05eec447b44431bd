"""The end of a grouped matmul. Bias and adapters join its sums, so nothing is rounded before the activation."""

import triton
import triton.language as tl

from moecheck.optimized.kernels.activate import activate
from moecheck.optimized.kernels.align import token_slots


@triton.jit
def _scale_and_bias(
    acc: tl.tensor,
    matrix: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    input_weights: tl.tensor,
    pairs: tl.tensor,
    P: tl.tensor,
) -> tl.tensor:
    if input_weights is not None:
        acc *= tl.load(input_weights + pairs, pairs < P, 0.0).to(tl.float32)[None, :]
    if matrix.row_scales is not None:
        acc *= tl.load(matrix.row_scales + at, inside, 0.0)[:, None]
    if matrix.bias is not None:
        acc += tl.load(matrix.bias + at, inside, 0.0).to(tl.float32)[:, None]
    return acc


@triton.jit
def slots_present(slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A word with a bit for each slot that occurs, and how many do."""
    bit = tl.arange(0, 32)
    present = tl.max((bit[:, None] == slot[None, :]).to(tl.int32), 1)
    return tl.sum(present << bit, 0), tl.sum(present, 0)


@triton.jit
def lowest_bit(word: tl.tensor) -> tl.tensor:
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def finish(
    acc: tl.tensor,  # [outputs, pairs], of `first`
    up: tl.tensor,  # likewise, of `second`
    first: tl.tuple,
    second: tl.tuple,
    input_weights: tl.tensor,
    out: tl.tensor,
    shrunk: tl.tensor,
    token_slot: tl.tensor,
    slot_enabled: tl.tensor,
    expert: tl.tensor,
    pairs: tl.tensor,
    outputs: tl.tensor,
    sizes: tl.tuple,
    parameters: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """From the base products to the stored tile. `project_kernel` describes the arguments."""
    P, k, E, L, N, R = sizes
    acc = _scale_and_bias(acc, first, expert * N + outputs, outputs < N, input_weights, pairs, P)
    if GATED:
        up = _scale_and_bias(up, second, expert * N + outputs, outputs < N, input_weights, pairs, P)

    if shrunk is not None:
        # The expand is a few more steps of the matmul, one for each adapter in the block, with the rows of
        # other adapters read as zeros. Adapters that no pair of the block uses are never loaded.
        slots = token_slots(token_slot, slot_enabled, pairs // k, pairs < P, L)
        present, count = slots_present(slots)
        shrunk_rows = shrunk + pairs.to(tl.int64)[None, :] * (2 * R if GATED else R)
        for first_rank in range(0, R, RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            in_b = (outputs < N)[:, None] & (ranks < R)[None, :]
            waiting = present
            for _ in tl.range(count, num_stages=2):
                slot = lowest_bit(waiting)
                waiting &= waiting - 1
                mine = (slots == slot)[None, :] & (ranks < R)[:, None]
                b_at = ((slot * E + expert) * N + outputs)[:, None] * R + ranks[None, :]
                low_rank = tl.load(shrunk_rows + ranks[:, None], mine, 0.0)
                acc = tl.dot(tl.load(first.lora_b + b_at, in_b, 0.0), low_rank, acc, input_precision="ieee")
                if GATED:
                    low_rank = tl.load(shrunk_rows + R + ranks[:, None], mine, 0.0)
                    up = tl.dot(tl.load(second.lora_b + b_at, in_b, 0.0), low_rank, up, input_precision="ieee")

    out_at, inside = pairs.to(tl.int64)[None, :] * N + outputs[:, None], (pairs < P)[None, :] & (outputs < N)[:, None]
    if first.projected is not None:
        tl.store(first.projected + out_at, acc, inside)
        if GATED:
            tl.store(second.projected + out_at, up, inside)
    if GATED:
        acc = activate(acc, up, parameters, ACTIVATION)
    elif ACTIVATION is not None:
        acc = activate(acc, 1.0, parameters, ACTIVATION)
    tl.store(out + out_at, acc, inside)
