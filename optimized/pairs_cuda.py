"""The arguments that kernels/pairs.cuh declares."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.optimized.nvrtc import address

THREADS = 1024
_C_TYPES = {torch.int32: "int", torch.int64: "long long"}


class Pairs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("topk_ids", "token_slot", "slot_enabled", "expert_map")),
        *((name, ctypes.c_int) for name in ("count", "top_k", "experts", "slots")),
    )


class IndexTypes(NamedTuple):
    id: torch.dtype = torch.int32
    slot: torch.dtype = torch.int32
    map: torch.dtype = torch.int32

    def defines(self) -> dict[str, str]:
        return {name.upper(): _C_TYPES[dtype] for name, dtype in self._asdict().items()}


def describe(
    topk_ids: Tensor, token_slot: Tensor | None, slot_enabled: Tensor | None, expert_map: Tensor | None, experts: int
) -> tuple[Pairs, IndexTypes]:
    """Of contiguous tensors."""
    sizes = (topk_ids.numel(), topk_ids.shape[1], experts, 0 if slot_enabled is None else slot_enabled.numel())
    types = IndexTypes(
        topk_ids.dtype,
        torch.int32 if token_slot is None else token_slot.dtype,
        torch.int32 if expert_map is None else expert_map.dtype,
    )
    return Pairs(*map(address, (topk_ids, token_slot, slot_enabled, expert_map)), *sizes), types
