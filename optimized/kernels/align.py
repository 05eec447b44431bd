"""The twin of align.cu for devices without CUDA: the same counting sort, one program for each list."""

import triton
import triton.language as tl


@triton.jit
def token_slots(
    token_slot: tl.tensor, slot_enabled: tl.tensor, tokens: tl.tensor, valid: tl.tensor, L: tl.tensor
) -> tl.tensor:
    """The enabled slot of each token, or −1."""
    slot = tl.load(token_slot + tokens, valid, -1)
    known = (slot >= 0) & (slot < L)
    return tl.where(tl.load(slot_enabled + slot, known, 0) != 0, slot, -1).to(tl.int32)


@triton.jit
def local_experts(
    topk_ids: tl.tensor, expert_map: tl.tensor, pairs: tl.tensor, valid: tl.tensor, E: tl.tensor
) -> tl.tensor:
    """The local expert of each pair, or −1."""
    expert = tl.load(topk_ids + pairs, valid, -1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, (expert >= 0) & (expert < E), -1)
    return tl.where((expert >= 0) & (expert < E), expert, -1).to(tl.int32)


@triton.jit
def _listed_experts(
    topk_ids: tl.tensor,
    token_slot: tl.tensor,
    slot_enabled: tl.tensor,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
) -> tl.tensor:
    expert = local_experts(topk_ids, expert_map, pairs, pairs < P, E)
    if token_slot is not None:
        slot = token_slots(token_slot, slot_enabled, pairs // k, pairs < P, L)
        expert = tl.where(slot == tl.program_id(0), expert, -1)
    return expert


@triton.jit(do_not_specialize=["P", "k", "E", "L", "block_size", "blocks"])
def align_kernel(
    topk_ids: tl.tensor,  # [T, k], P = T·k pairs
    token_slot: tl.tensor,  # [T]; None for the base list
    slot_enabled: tl.tensor,  # [L]
    expert_map: tl.tensor,  # [E] or None
    sorted_ids: tl.tensor,  # [lists, blocks · block_size]
    block_experts: tl.tensor,  # [lists, blocks]
    padded_count: tl.tensor,  # [lists]
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
    block_size: tl.tensor,
    blocks: tl.tensor,
    PAIRS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    sorted_ids += row.to(tl.int64) * blocks * block_size
    block_experts += row.to(tl.int64) * blocks
    lanes = tl.arange(0, PAIRS)
    for start in range(0, blocks * block_size, PAIRS):
        tl.store(sorted_ids + start + lanes, P, start + lanes < blocks * block_size)
        tl.store(block_experts + start + lanes, -1, start + lanes < blocks)
    tl.debug_barrier()

    used = 0
    for first in range(0, E, EXPERTS):
        experts = first + tl.arange(0, EXPERTS)
        counts = tl.zeros((EXPERTS,), tl.int32)
        for start in range(0, P, PAIRS):
            expert = _listed_experts(topk_ids, token_slot, slot_enabled, expert_map, start + lanes, P, k, E, L)
            counts += tl.sum((expert[:, None] == experts[None, :]).to(tl.int32), 0)
        padded = (counts + block_size - 1) // block_size * block_size
        cursor = used + tl.cumsum(padded, 0) - padded
        used += tl.sum(padded, 0)
        for start in range(0, P, PAIRS):
            expert = _listed_experts(topk_ids, token_slot, slot_enabled, expert_map, start + lanes, P, k, E, L)
            hits = (expert[:, None] == experts[None, :]).to(tl.int32)
            position = tl.sum(hits * (cursor[None, :] + tl.cumsum(hits, 0) - 1), 1)
            placed = (expert >= first) & (expert < first + EXPERTS)
            tl.store(sorted_ids + position, start + lanes, placed)
            tl.store(block_experts + position // block_size, expert, placed & (position % block_size == 0))
            cursor += tl.sum(hits, 0)
    tl.store(padded_count + row, used)
