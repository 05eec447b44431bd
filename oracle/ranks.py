"""Verdicts on each rank's part of a layer, and then on their sum."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle import budget
from moecheck.oracle.layer import Expectation, expect, witnessed_at_once
from moecheck.oracle.verdict import Verdict
from moecheck.oracle.witnesses import added_outputs, witness_outputs


class Ranks:
    """If one panel can examine every token, the parts' witnesses are added up on the way and serve the sum too."""

    def __init__(self, whole: Problem, precision: Precision, shrink_parts: int = 1) -> None:
        self._whole, self._precision, self._shrink_parts = whole, precision, shrink_parts
        self._parts: list[Expectation] = []
        self._witnesses: Tensor | None = None

    def judge_part(self, p: Problem, output: Tensor) -> Verdict:
        """Parts are given in the order in which they are added."""
        part, drawn = expect(p, self._precision, self._shrink_parts), None
        self._parts.append(part)
        if 0 < p.tokens <= witnessed_at_once(self._whole):
            with torch.inference_mode():
                drawn = witness_outputs(p, part.contract)
                self._witnesses = added_outputs(self._witnesses, drawn, part.contract)
        return replace(part, witnesses=drawn).judge(output, measure=False)

    def expect_sum(self) -> Expectation:
        drawn, self._witnesses = self._witnesses, None
        return replace(expect_sum(self._whole, self._parts), witnesses=drawn)


def expect_sum(whole: Problem, parts: Sequence[Expectation]) -> Expectation:
    """For the ranks' outputs added up in the dtype of `x`. The truth is the whole layer's, not the sum of theirs."""
    contract = replace(parts[0].contract, shrink_parts=1)
    variance = budget.summing(contract, "output", torch.stack([part.truth for part in parts], 1))
    for part in parts:
        variance += part.sigma.square()
    return Expectation(whole, contract, reference.layer(whole), variance.sqrt(), tuple(parts))
