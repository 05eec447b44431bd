"""The exact check of an alignment. The order of groups, and of pairs within a group, is free."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.alignment import AlignProblem
from moecheck.oracle.verdict import Verdict


def judge_alignment(p: AlignProblem, result: Sequence[Tensor]) -> Verdict:
    """Judge the triple `(sorted_ids, block_experts, padded_count)`."""
    experts = reference.local_ids(p.topk_ids, p.expert_map).cpu()
    if p.token_slot is None or p.slot_enabled is None:
        lists = {"": experts}
    else:
        slots = reference.token_slots(p.token_slot, p.slot_enabled).cpu()[:, None]
        lists = {f"slot {s}: ": torch.where(slots == s, experts, -1) for s in range(len(p.slot_enabled))}

    if len(result) != 3 or any(part.dtype not in (torch.int32, torch.int64) for part in result):
        return Verdict("fail", "the result must be three tensors of integers", "shape", cause="form")
    if result[2].numel() != len(lists) or any(part.numel() % max(1, len(lists)) for part in result):
        return Verdict("fail", f"the result must hold {len(lists)} lists, with a count for each", "shape", cause="form")
    for row, (name, wanted) in enumerate(lists.items()):
        ids, blocks, count = (part.cpu().long().view(len(lists), part.numel() // len(lists))[row] for part in result)
        if fault := _first_fault(wanted.flatten(), ids, blocks, int(count), p.block_size):
            return Verdict("fail", name + fault[1], "alignment", cause=fault[0])
    return Verdict("pass")


def _first_fault(wanted: Tensor, ids: Tensor, blocks: Tensor, count: int, block_size: int) -> tuple[str, str] | None:
    """A cause and a sentence. `wanted` [T·k] is each pair's local expert, or −1 if this list leaves it out."""
    sentinel = len(wanted)
    needed = int((-(-torch.bincount(wanted[wanted >= 0]) // block_size)).sum()) * block_size
    if count != needed:
        return "padded count", f"the padded count is {count}, but the groups need {needed}"
    if len(ids) < count or len(blocks) * block_size < count:
        return (
            "padded length",
            f"the padded count is {count}, but there is room for {len(ids)} ids and {len(blocks)} blocks",
        )
    if (at := _first((ids < 0) | (ids > sentinel))) is not None:
        return (
            "stray pair id",
            f"position {at} holds {int(ids[at])}, which is neither a pair nor the sentinel {sentinel}",
        )
    if (at := _first(ids[count:] != sentinel)) is not None:
        return "tail unfilled", f"position {count + at}, past the padded count, is not the sentinel {sentinel}"
    if (at := _first(blocks[count // block_size :] != -1)) is not None:
        return "tail unfilled", f"block {count // block_size + at}, past the padded count, has an expert other than -1"

    positions = torch.where(ids != sentinel)[0]
    pairs, groups = ids[positions], blocks[positions // block_size]
    times = torch.bincount(pairs, minlength=sentinel)
    if (at := _first(times != (wanted >= 0))) is not None:
        return "pair lost or repeated", f"pair {at} is listed {int(times[at])} times instead of {int(wanted[at] >= 0)}"
    if (at := _first(groups != wanted[pairs])) is not None:
        pair = int(pairs[at])
        return (
            "wrong expert",
            f"pair {pair} belongs to expert {int(wanted[pair])} but is in a block of expert {int(groups[at])}",
        )
    return None


def _first(mask: Tensor) -> int | None:
    found = torch.where(mask)[0]
    return int(found[0]) if len(found) else None
