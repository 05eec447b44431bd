"""Verdicts on each rank's part of a layer, and then on their sum."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.chunks import FEW_WITNESSES
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.budget import Variance
from moecheck.oracle.expectation import Expectation, expect, witnessed_at_once
from moecheck.oracle.formula import OUTPUT, Arithmetic, outputs
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import Verdict
from moecheck.oracle.witnesses import Witnesses


class Ranks:
    """If the witnesses can examine every token, their outputs on the parts are added up, and serve the sum too."""

    def __init__(self, whole: Problem, precision: Precision, shrink_parts: int = 1) -> None:
        self._whole, self._precision, self._shrink_parts = whole, precision, shrink_parts
        self._has_room = 0 < whole.tokens <= witnessed_at_once(Subject.of(whole))
        self._parts: list[Expectation] = []
        self._witnesses: Tensor | None = None

    @torch.inference_mode()
    def judge_part(self, p: Problem, output: Tensor) -> Verdict:
        """Parts are given in the order in which they are added."""
        part, drawn = expect(p, self._precision, self._shrink_parts), None
        self._parts.append(replace(part, prepared=None))
        if self._has_room:
            drawn = outputs(part.subject, how := Witnesses(part.contract, p.x.device, FEW_WITNESSES))
            self._witnesses = drawn.clone() if self._witnesses is None else how.round(OUTPUT, self._witnesses + drawn)
        return replace(part, witnesses=drawn).judge(output, measure=False)

    def expect_sum(self) -> Expectation:
        drawn, self._witnesses = self._witnesses, None
        return replace(expect_sum(self._whole, self._parts), witnesses=drawn)


@torch.inference_mode()
def expect_sum(whole: Problem, parts: Sequence[Expectation]) -> Expectation:
    """For the ranks' outputs added up in the dtype of `x`. The truth is the whole layer's, not the sum of theirs.

    Only with quantized inputs is it that sum, since each rank then has scales of its own.
    """
    contract, s = replace(parts[0].contract, shrink_parts=1), Subject.of(whole)
    terms = torch.stack([torch.stack([part.truth, part.sigma.square()], 1) for part in parts], 1)
    total, variance = Variance(contract).add_up(OUTPUT, terms).unbind(1)
    if s.follows_quantization:
        return Expectation(s, contract, total, variance.sqrt(), tuple(parts))
    return Expectation(whole, contract, outputs(s, Arithmetic())[:, 0], variance.sqrt(), tuple(parts), prepared=s)
