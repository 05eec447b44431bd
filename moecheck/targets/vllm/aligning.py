"""vLLM's `moe_align_block_size` and `moe_lora_align_block_size`."""

from dataclasses import replace

import torch

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.errors import Unsupported
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget
from moecheck.targets.vllm import library
from moecheck.targets.vllm.adapters import TokenMap, is_recent
from moecheck.targets.vllm.experts import MAX_EXPERTS
from moecheck.targets.vllm.library import MOE, find

_align = find("moe_align_block_size", f"{MOE}.moe_align_block_size")
_SUPPORTS = Supports(
    max_experts=MAX_EXPERTS, indices=("int32", "int64"), excludes={"vLLM aligns no empty batch": {"tokens": 0}}
)


@library.translating()
def align(p: AlignProblem) -> Alignment:
    if p.token_slot is not None:
        raise Unsupported("moe_align_block_size knows nothing of slots")
    return Alignment(*_align(p.topk_ids, p.block_size, p.experts, p.expert_map, ignore_invalid_experts=True))


@library.translating()
def align_by_slot(p: AlignProblem) -> Alignment:
    """vLLM neither writes nor reads the list of a slot that is disabled or has no token, so that is emptied here."""
    assert p.token_slot is not None
    assert p.slot_enabled is not None
    L, tokens = len(p.slot_enabled), TokenMap(len(p.slot_enabled), len(p.topk_ids), p.topk_ids.device)
    tokens.update(p.token_slot, p.slot_enabled)
    _, ids, experts, count = tokens.punica.moe_lora_align_block_size(
        p.topk_ids, len(p.topk_ids), p.block_size, p.experts, L, tokens.enabled, p.expert_map
    )
    busy = p.slot_enabled & torch.isin(torch.arange(L, device=ids.device), p.token_slot.long())
    return Alignment(
        torch.where(busy[:, None], ids.view(L, -1), p.pairs),
        torch.where(busy[:, None], experts.view(L, -1), -1),
        torch.where(busy, count, 0),
    )


BASE = FunctionTarget(
    align,
    replace(_SUPPORTS, max_slots=0),
    stage="align",
    notes=library.notes(),
    source=library.source(),
    devices=("cuda",),
)
BY_SLOT = replace(
    BASE,
    function=align_by_slot,
    supports=replace(
        _SUPPORTS, expert_map=is_recent(), excludes={**_SUPPORTS.excludes, "it needs slots": {"slots": 0}}
    ),
)
