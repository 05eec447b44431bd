"""Finding where an unexplained error arises, by calling the target again with parts of its problem set to zero."""

import bisect
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Problem, Projection
from moecheck.core.target import Target
from moecheck.harness.calling import Clock, Ended, one_call
from moecheck.oracle import Verdict, expect
from moecheck.oracle.diagnosis.projections import wrong_projection

_BLOCK = 16  # the narrowest tile of any matmul
_LEAST_BUDGET_USED = 5  # a smaller error would go away with any part
_KEPT_CHANNELS = 32


def with_place(verdict: Verdict, target: Target, p: Problem, device: torch.device, clock: Clock) -> Verdict:
    """A failure's verdict, with what could be learned of its place added to its explanation."""
    if verdict.cause or not verdict.explanation or (verdict.budget_used or 0) < _LEAST_BUDGET_USED:
        return verdict
    search = _Search(target, p, device, clock)
    places = [search.terms() or search.projection(), *search.ranges()]
    explanation = " ".join([verdict.explanation, *filter(None, places)])
    return replace(verdict, explanation=explanation, reason=verdict.reason.replace(verdict.explanation, explanation))


class _Search:
    def __init__(self, target: Target, p: Problem, device: torch.device, clock: Clock) -> None:
        self._target, self._p, self._device, self._clock = target, p, device, clock

    def terms(self) -> str:
        p, without = self._p, {}
        for name, q in p.projections.items():
            if q.lora_a is not None and q.lora_b is not None:
                a = q.lora_a if p.shared_a else torch.zeros_like(q.lora_a)
                without[f"{name}'s adapter"] = {name: replace(q, lora_a=a, lora_b=torch.zeros_like(q.lora_b))}
            if q.bias is not None:
                without[f"{name}'s bias"] = {name: replace(q, bias=torch.zeros_like(q.bias))}
        problems = {term: replace(p, **change) for term, change in without.items()}  # type: ignore[arg-type]
        if p.shared:
            silent = _without_inputs(p.shared.down, 0, p.shared.down.shape[2])
            problems["the shared expert"] = replace(p, shared=replace(p.shared, down=silent))
        found = [term for term, problem in problems.items() if self._passes(problem)]
        return f"The error goes away when {' or '.join(found)} is zero." if found else ""

    def projection(self) -> str:
        """With one expert a token and few hidden channels, the output is wide enough to tell what entered down."""
        p = self._p
        weights = p.topk_weights.clone()
        weights[:, 1:] = 0
        narrow = replace(p, topk_weights=weights, down=_without_inputs(p.down, _KEPT_CHANNELS, p.intermediate))
        output = self._call(narrow)
        if output is None or p.shared or p.weight_on_input:
            return ""
        return wrong_projection(narrow, self._target.precision, output, min(_KEPT_CHANNELS, p.intermediate))

    def ranges(self) -> list[str]:
        p = self._p

        def without_x(p: Problem, start: int, stop: int) -> Problem:
            x = p.x.clone()
            x[:, start:stop] = 0
            return replace(p, x=x)

        def without_hidden(p: Problem, start: int, stop: int) -> Problem:
            return replace(p, down=_without_inputs(p.down, start, stop))

        return [
            self._range(p.hidden, without_x, f"H = {p.hidden}", "the first matmul's K"),
            self._range(p.intermediate, without_hidden, f"I = {p.intermediate}", "down's K"),
        ]

    def _range(self, size: int, without: Callable[[Problem, int, int], Problem], sizes: str, name: str) -> str:
        """The shortest run of blocks without which it passes, if that is a minor part and is wrong by itself."""
        p, starts = self._p, range(_BLOCK, size, _BLOCK)
        start = _BLOCK * bisect.bisect_left(starts, True, key=lambda at: not self._passes(without(p, at, size)))
        stops = range(start + _BLOCK, min(size, start + size // 2 + _BLOCK), _BLOCK)
        found = bisect.bisect_left(stops, True, key=lambda at: self._passes(without(p, start, at)))
        stop = stops[found] if found < len(stops) else size
        if stop - start > size // 2 + _BLOCK or stop - start == size:
            return ""
        # An error that needs large values goes away without any long enough range, such as the rest.
        rest = (0, start) if start > size - stop else (stop, size)
        fresh = replace(p, x=p.x.roll(_BLOCK + 1, 1))  # or the largest values may just happen to lie in the range
        if self._passes(without(fresh, *rest)) or not self._passes(without(fresh, start, stop)):
            return ""
        return f"On a case with {sizes}, it comes from inputs {start}-{stop - 1} of {name}."

    def _passes(self, p: Problem) -> bool:
        output = self._call(p)
        return output is not None and bool(expect(p, self._target.precision).judge(output, diagnose=False))

    def _call(self, p: Problem) -> Tensor | None:
        try:
            return one_call(self._target, p, self._device, self._clock)
        except Ended:
            return None


def _without_inputs(q: Projection, start: int, stop: int) -> Projection:
    weight = q.storage.without_inputs(q, start, stop)
    if q.lora_a is None:
        return replace(q, weight=weight)
    lora_a = q.lora_a.clone()
    lora_a[..., start:stop] = 0
    return replace(q, weight=weight, lora_a=lora_a)
