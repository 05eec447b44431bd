"""Models of a kernel for the masked layout, and faults in them."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.masked import MaskedProblem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.fuzz.faults.full_model import Full, FullStepwise
from moecheck.fuzz.faults.model import Model

_TILE = 4


class Masked:
    """Lists each expert's rows in a workspace, in whole tiles with −1 in the unused slots, and works through that."""

    experts: type[Model] = Full

    def __init__(self, p: MaskedProblem) -> None:
        self.workspace = p.expert_num_tokens.new_full((0,), -1, dtype=torch.long)

    def set_adapters(self, p: MaskedProblem) -> None:
        """Each call brings them."""

    def __call__(self, p: MaskedProblem) -> Tensor:
        counts, out = p.expert_num_tokens.long(), torch.empty_like(p.x)
        room = counts + -counts % _TILE
        expert = torch.repeat_interleave(room)
        place = torch.arange(len(expert), device=expert.device) - (room.cumsum(0) - room)[expert]
        is_used = place < counts[expert]
        if (lacking := len(expert) - len(self.workspace)) > 0:
            self.workspace = torch.nn.functional.pad(self.workspace, (0, lacking), value=-1)
        self.clear()
        slots = self.workspace[: len(expert)]
        slots[is_used] = (expert * p.max_tokens + place)[is_used]

        is_listed = (slots >= 0) & (slots < len(p.x) * p.max_tokens)
        rows, expert = slots[is_listed], expert[is_listed]
        layer = replace(p.as_layer().select(rows), topk_ids=expert[:, None], padding=None)
        results, targets = self.experts(layer)(layer), self.destinations(p, rows, expert)
        for e in expert.unique().tolist():
            out.flatten(0, 1)[targets[expert == e]] = results[expert == e]
        return out

    def clear(self) -> None:
        self.workspace.fill_(-1)

    def destinations(self, p: MaskedProblem, rows: Tensor, expert: Tensor) -> Tensor:
        return rows


class StepwiseMasked(Masked):
    """The same, rounding wherever the default contract lets it."""

    experts = FullStepwise


class ResultsInAnotherExpert(Masked):
    """Output slabs are counted over the experts that have tokens, so after an idle one each lands in an earlier
    expert's (FlashInfer 3103)."""

    def destinations(self, p: MaskedProblem, rows: Tensor, expert: Tensor) -> Tensor:
        return rows - (p.expert_num_tokens == 0).cumsum(0)[expert] * p.max_tokens


class StaleUnusedSlots(Masked):
    """The unused slots of a tile keep the rows that an earlier call listed there (SGLang 24850)."""

    def clear(self) -> None:
        """It was cleared when it was made."""


def as_target(masked: type[Masked]) -> PreparedTarget:
    return PreparedTarget(masked, Supports.everything(), deterministic=True, memory=_memory, stage="masked")


def _memory(case: Case) -> int:
    return Model.memory(case) + max((case.tokens, *case.calls)) * case.experts * case.hidden * case.item_bytes


MASKED, STEPWISE_MASKED = as_target(Masked), as_target(StepwiseMasked)
RESULTS_IN_ANOTHER_EXPERT, STALE_UNUSED_SLOTS = as_target(ResultsInAnotherExpert), as_target(StaleUnusedSlots)
