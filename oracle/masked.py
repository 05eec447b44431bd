"""The verdict on the masked layout: its valid rows are the tokens of a layer with k = 1."""

from dataclasses import replace
from typing import Any

import torch

from moecheck.core.masked import MaskedProblem
from moecheck.core.precision import Precision
from moecheck.oracle.sampled import expect_any_size
from moecheck.oracle.verdict import Verdict, name_indices, wrong_form

_NOT_IN_THIS_LAYOUT = frozenset({"routing_weight", "weighted", "partial_sum"})
_MOST_EXPERTS_NAMED = 4


def judge_masked(p: MaskedProblem, output: Any, precision: Precision | None = None) -> Verdict:
    """The verdict's `tokens` count the valid rows, expert by expert."""
    return MaskedExpectation(p, precision or Precision()).judge(output)


class MaskedExpectation:
    def __init__(self, p: MaskedProblem, precision: Precision) -> None:
        self._problem, self._is_valid = p, ~p.padding
        own = replace(precision, rounds=set(precision.rounds) - _NOT_IN_THIS_LAYOUT)
        self._of_rows = expect_any_size(p.valid_rows(), own)

    def judge(self, output: Any, **options: bool) -> Verdict:
        if (fault := wrong_form(output, self._problem.x)) is not None:
            return fault
        verdict = self._of_rows.judge(output[self._is_valid], **options)
        if not verdict.tokens or not verdict.reason:
            return verdict
        return replace(verdict, reason=f"{verdict.reason} {self._in_the_layout(verdict.tokens)}")

    def _in_the_layout(self, tokens: tuple[int, ...]) -> str:
        experts, rows = (index[list(tokens)] for index in torch.where(self._is_valid))
        wrong = experts.unique().tolist()
        named = [f"x[{e}, {name_indices(rows[experts == e].tolist(), 3)}]" for e in wrong[:_MOST_EXPERTS_NAMED]]
        more = f" and rows of {len(wrong) - len(named)} more experts" * (len(wrong) > len(named))
        return f"Those tokens are {', '.join(named)}{more}."
