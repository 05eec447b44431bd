"""The alignment stage's problem and result. Pair `t·k + j` is token `t` with its `j`-th expert."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moecheck.core.errors import InputError


@dataclass(frozen=True, eq=False)
class AlignProblem:
    """Sort pairs by local expert and pad each group to whole blocks; with slots, once for each slot."""

    topk_ids: Tensor  # [T, k] int32 or int64, global expert ids; −1 for none
    token_slot: Tensor | None  # [T] int32 or int64; None asks for the base alignment
    slot_enabled: Tensor | None  # [L] bool
    experts: int
    block_size: int
    expert_map: Tensor | None = None  # [E]

    def __post_init__(self) -> None:
        if self.topk_ids.ndim != 2 or self.experts < 1 or self.block_size < 1:
            raise InputError("alignment needs topk_ids of [T, k], and experts and block_size of at least 1")
        if (self.token_slot is None) != (self.slot_enabled is None):
            raise InputError("token_slot and slot_enabled go together")
        if self.token_slot is not None and self.token_slot.shape != self.topk_ids.shape[:1]:
            raise InputError(f"token_slot must be [{len(self.topk_ids)}]; got {list(self.token_slot.shape)}")
        if self.expert_map is not None and self.expert_map.shape != (self.experts,):
            raise InputError(f"expert_map must be [{self.experts}]; got {list(self.expert_map.shape)}")

    @property
    def pairs(self) -> int:
        return self.topk_ids.numel()

    @property
    def max_blocks(self) -> int:
        """The most blocks that any routing can fill: a group's first pair opens a block, then every full one."""
        groups = min(self.experts, self.pairs)
        return groups + (self.pairs - groups) // self.block_size


class Alignment(NamedTuple):
    """vLLM's triple, in int32. With slots, the first two have a leading L and the count has L entries."""

    sorted_ids: Tensor  # [blocks · block_size] pair ids, padded with T·k
    block_experts: Tensor  # [blocks] local expert of each block, −1 past the count
    padded_count: Tensor  # [1] how many of sorted_ids are in use
