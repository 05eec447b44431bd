"""Deciding whether an unexplained error is rounding, before a looser contract is advised for it.

A wrong formula is a smooth function of the inputs, and so errs almost alike on inputs that are almost the same.
Rounding does not: a small change of the inputs draws its errors afresh.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.tensors import map_tensors, named_tensors
from moecheck.harness.calling import Ended
from moecheck.oracle import Verdict

_Problem = TypeVar("_Problem")

_NUDGE = 2.0**-6  # a few steps of bfloat16, the coarsest format that a contract can name
# Rounded weights stay as they were, and are about half of TF32's error. A formula's error keeps 0.99 and more.
_MOST_CORRELATION = 0.85


def nudged(problem: _Problem) -> _Problem:
    """With each element of its first input, such as `x`, changed by up to that share."""
    first = next(tensor for _, tensor in named_tensors(problem) if tensor.dtype in TORCH_DTYPES.values())

    def change(tensor: Tensor) -> Tensor:
        if tensor is not first:
            return tensor
        places = torch.arange(first.numel(), device=first.device).view(first.shape)
        moved = first.float() * (1 + _NUDGE * torch.sin(places.double().square()).float())
        return first.new_empty_strided(first.shape, first.stride()).copy_(moved)

    return map_tensors(problem, change)


def with_advice(verdict: Verdict, on_nudged_inputs: Callable[[], Verdict]) -> Verdict:
    """`verdict` names a looser contract that would cover its error."""
    try:
        again = on_nudged_inputs()
    except Ended:
        return verdict
    if again.looser_contract != verdict.looser_contract or again.residual.shape != verdict.residual.shape:
        return verdict
    correlation = torch.cosine_similarity(verdict.residual.flatten(), again.residual.flatten(), 0)
    if correlation > _MOST_CORRELATION:
        cause, sentence = "", "None of the formulas tried fits. It is not rounding: it follows the inputs smoothly."
    else:
        cause = "lower precision"
        sentence = f"It behaves as rounding does, and would pass if the target declared {verdict.looser_contract}."
    reason = verdict.reason.replace(verdict.explanation, sentence)
    return replace(verdict, cause=cause, explanation=sentence, reason=reason)
