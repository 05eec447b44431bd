"""vLLM's `moe_align_block_size` and `moe_lora_align_block_size`."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.errors import Unsupported
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget
from moecheck.targets.vllm import library
from moecheck.targets.vllm.adapters import TokenMap, is_recent
from moecheck.targets.vllm.experts import MAX_EXPERTS
from moecheck.targets.vllm.library import MOE, find

library.start()
_align = find("moe_align_block_size", f"{MOE}.moe_align_block_size")
_SUPPORTS = Supports(
    max_experts=MAX_EXPERTS, indices=("int32", "int64"), excludes={"vLLM aligns no empty batch": {"tokens": 0}}
)


@library.translating()
def align(p: AlignProblem) -> Alignment:
    if p.token_slot is not None:
        raise Unsupported("moe_align_block_size knows nothing of slots")
    return Alignment(*_align(p.topk_ids, p.block_size, p.experts, p.expert_map, ignore_invalid_experts=True))


class BySlot:
    """vLLM neither writes nor reads the list of a slot that is disabled or has no token, so `finish` empties it."""

    def __init__(self, p: AlignProblem) -> None:
        assert p.token_slot is not None
        assert p.slot_enabled is not None
        self._p, self._slots = p, len(p.slot_enabled)
        self._tokens = TokenMap(self._slots, len(p.topk_ids), p.topk_ids.device)
        self._tokens.update(p.token_slot, p.slot_enabled)
        self._busy = p.slot_enabled & torch.isin(torch.arange(self._slots).to(p.topk_ids.device), p.token_slot.long())

    def launch(self) -> tuple[Tensor, ...]:
        p, tokens = self._p, self._tokens
        return tokens.punica.moe_lora_align_block_size(
            p.topk_ids, len(p.topk_ids), p.block_size, p.experts, self._slots, tokens.enabled, p.expert_map
        )

    def finish(self, results: tuple[Tensor, ...]) -> Alignment:
        _, ids, experts, count = results
        return Alignment(
            torch.where(self._busy[:, None], ids.view(self._slots, -1), self._p.pairs),
            torch.where(self._busy[:, None], experts.view(self._slots, -1), -1),
            torch.where(self._busy, count, 0),
        )


@library.translating()
def align_by_slot(p: AlignProblem) -> Alignment:
    theirs = BySlot(p)
    return theirs.finish(theirs.launch())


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
