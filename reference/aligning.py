"""Pairs sorted by expert and padded to whole blocks."""

import torch
from torch import Tensor

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.reference.experts import local_ids, token_slots


def align(p: AlignProblem) -> Alignment:
    """Pairs with no local expert are left out. With slots, row `s` holds the tokens of enabled slot `s`."""
    experts = local_ids(p.topk_ids, p.expert_map)
    if p.token_slot is None or p.slot_enabled is None:
        sorted_ids, block_experts, count = _align_rows(p, [experts])
        return Alignment(sorted_ids[0], block_experts[0], count)
    slots = token_slots(p.token_slot, p.slot_enabled)[:, None]
    return _align_rows(p, [torch.where(slots == s, experts, -1) for s in range(len(p.slot_enabled))])


def _align_rows(p: AlignProblem, rows: list[Tensor]) -> Alignment:
    sorted_ids = p.topk_ids.new_full((len(rows), p.max_blocks * p.block_size), p.pairs, dtype=torch.int32)
    block_experts = sorted_ids.new_full((len(rows), p.max_blocks), -1)
    count = sorted_ids.new_zeros(len(rows))
    for row, experts in enumerate(rows):
        block = 0
        for e in experts[experts >= 0].unique().tolist():
            for pairs in torch.where(experts.flatten() == e)[0].split(p.block_size):
                sorted_ids[row, block * p.block_size :][: len(pairs)] = pairs
                block_experts[row, block] = e
                block += 1
        count[row] = block * p.block_size
    return Alignment(sorted_ids, block_experts, count)
