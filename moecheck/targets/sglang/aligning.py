"""SGLang's `moe_align_block_size`, and the alignment by slot of its classic path for adapters."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.errors import Unsupported
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget
from moecheck.targets.sglang import library

_CLASSIC_BLOCK = 64
_TRITON_PAIRS = 64  # past these, the base alignment is CUDA


def _local_ids(p: AlignProblem) -> Tensor:
    """Its dispatcher applies the expert map."""
    return p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids].masked_fill(p.topk_ids < 0, -1)


def _without_idle_blocks(sorted_ids: Tensor, experts: Tensor, count: Tensor, p: AlignProblem) -> Alignment:
    """SGLang puts the pairs with no expert first, in blocks of their own, and writes nothing past the count."""
    blocks = int(count) // p.block_size
    idle = int((experts[:blocks] < 0).cumprod(0).sum())
    spare = max(0, p.max_blocks - (blocks - idle))
    return Alignment(
        torch.nn.functional.pad(sorted_ids[idle * p.block_size : int(count)], (0, spare * p.block_size), value=p.pairs),
        torch.nn.functional.pad(experts[idle:blocks], (0, spare), value=-1),
        count.reshape(1) - idle * p.block_size,
    )


@library.importable()
def align(p: AlignProblem) -> Alignment:
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    if p.token_slot is not None:
        raise Unsupported("moe_align_block_size knows nothing of slots")
    sorted_ids, experts, count = moe_align_block_size(_local_ids(p), p.block_size, p.experts)
    return _without_idle_blocks(sorted_ids, experts, count, p)


@library.importable()
def align_by_slot(p: AlignProblem) -> Alignment:
    from sglang.srt.lora.lora_moe_runners import _compute_lora_alignment

    assert p.token_slot is not None
    assert p.slot_enabled is not None
    slots, device = len(p.slot_enabled), p.topk_ids.device
    enabled = torch.nn.functional.pad(p.slot_enabled.int(), (0, 1))  # base tokens have the slot after the last
    adapters = SimpleNamespace(
        lora_ranks=enabled,
        adapter_enabled=enabled,
        num_experts=p.experts,
        seg_indptr=torch.arange(len(p.topk_ids) + 1, dtype=torch.int32, device=device),
        req_to_lora=p.token_slot.masked_fill(p.token_slot < 0, slots).int(),
    )
    sorted_ids, experts, counts, _ = _compute_lora_alignment(_local_ids(p), adapters)
    counts = counts * enabled  # the count of a disabled slot is neither written nor read
    lists = [_without_idle_blocks(sorted_ids[slot], experts[slot], counts[slot], p) for slot in range(slots)]
    by_field = list(zip(*lists, strict=True))
    return Alignment(torch.stack(by_field[0]), torch.stack(by_field[1]), torch.cat(by_field[2]))


_ONLY_TRITON = {f"past {_TRITON_PAIRS} pairs the alignment is CUDA": {"pairs": {"min": _TRITON_PAIRS + 1}}}
BASE = FunctionTarget(
    align,
    Supports(
        max_slots=0, negative_ids=True, repeated_ids=True, excludes={} if torch.cuda.is_available() else _ONLY_TRITON
    ),
    stage="align",
    **library.declared("srt.lora.lora_moe_runners"),
)
BY_SLOT = replace(
    BASE,
    function=align_by_slot,
    supports=Supports(
        negative_ids=True,
        repeated_ids=True,
        max_experts=992,  # it pads them to a multiple of 32, which must stay under 1,024
        excludes={
            "it needs slots": {"slots": 0},
            f"its blocks are of {_CLASSIC_BLOCK}, and no fewer": {"block_size": {"max": _CLASSIC_BLOCK - 1}},
            f"its blocks are of {_CLASSIC_BLOCK}, and no more": {"block_size": {"min": _CLASSIC_BLOCK + 1}},
        },
    ),
    devices=("cuda",),
)
