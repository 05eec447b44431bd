"""Judging some tokens of a problem that is too large to judge whole."""

from dataclasses import replace
from typing import Any

import torch

from moecheck.core.chunks import SAMPLED_TOKENS, is_sampled
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.batch_scales import problem_with_known_scales
from moecheck.oracle.expectation import Expectation, expect
from moecheck.oracle.rounding import Contract
from moecheck.oracle.verdict import Verdict, wrong_form

_RUN = 16  # neighbouring tokens taken at each edge


def expect_any_size(p: Problem, precision: Precision) -> "Expectation | SampledExpectation":
    large = is_sampled(p.tokens, p.top_k, p.hidden, p.intermediate, p.x.device.type)
    return SampledExpectation(p, precision) if large else expect(p, precision)


def sampled_tokens(p: Problem) -> list[int]:
    """The first and the last, those on each side of element 2³¹ and 2³² of any likely buffer, and an even spread."""
    H, I, k = p.hidden, p.intermediate, p.top_k
    widths = {H, 2 * H, k * H, k * I, 2 * k * I, k * max(1, p.rank), 2 * k * max(1, p.rank)}
    edges = {0, p.tokens, *(limit // width for width in widths for limit in (2**31, 2**32))}
    chosen = {t for edge in edges for t in range(edge - _RUN, edge + _RUN) if 0 <= t < p.tokens}
    spread = max(_RUN, SAMPLED_TOKENS - len(chosen))
    return sorted(chosen | {p.tokens * i // spread for i in range(spread)})


class SampledExpectation:
    """The other tokens are only required to be finite, which still shows a row that was never written."""

    def __init__(self, p: Problem, precision: Precision) -> None:
        self._problem = problem_with_known_scales(p, Contract(precision, p.x.dtype))
        self._precision, self._tokens = precision, sampled_tokens(p)
        self._sample = self._expect(self._tokens)

    def judge(self, output: Any, **options: bool) -> Verdict:
        if (fault := wrong_form(output, self._problem.x)) is not None:
            return fault
        tokens, expectation, padding = self._tokens, self._sample, self._problem.padding
        is_stray = ~output.sum(1, dtype=torch.float32).isfinite()
        if strays := torch.where(is_stray if padding is None else is_stray & ~padding)[0][:_RUN].tolist():
            tokens = sorted({*tokens, *strays})
            expectation = self._expect(tokens)
        verdict = expectation.judge(output[tokens], **options)
        reason = f"{verdict.reason} A sample of {len(tokens)} of the {len(output):,} tokens was judged.".strip()
        return replace(verdict, reason=reason, tokens=tuple(tokens[t] for t in verdict.tokens), sampled=len(tokens))

    def _expect(self, tokens: list[int]) -> Expectation:
        part = self._problem.select(torch.tensor(tokens, device=self._problem.x.device))
        return replace(expect(part, self._precision), numbers=tokens)
