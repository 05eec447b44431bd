"""Making a failing case smaller, one field at a time, for as long as it fails in the same way."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.fuzz.result import Result


def shrink(failure: Result, run: Callable[[Case], Result], seconds: float) -> Result:
    """The smallest such failure found in that time."""
    deadline, tried = time.monotonic() + seconds, {failure.case}
    while True:
        for case in _smaller(failure.case):
            if time.monotonic() > deadline:
                return failure
            if case not in tried:
                tried.add(case)
                result = run(case)
                if (result.status, result.signature) == (failure.status, failure.signature):
                    failure = result
                    break
        else:
            return failure


def _smaller(case: Case) -> Iterator[Case]:
    for changes in _changes(case):
        with contextlib.suppress(InputError):
            yield replace(case, **changes)


def _changes(case: Case) -> Iterator[dict[str, Any]]:
    yield from ({"tokens": tokens} for tokens in _below(case.tokens, 1))
    yield {"local_experts": None}
    yield {"tp_size": 1, "tp_rank": 0}
    for slots in _below(case.slots, 0):
        yield {"ranks": case.ranks[:slots], "disabled": tuple(slot for slot in case.disabled if slot < slots)}
    yield {"disabled": ()}
    for rank in _below(max(case.ranks, default=1), 1):
        yield {"ranks": tuple(min(rank, each) for each in case.ranks)}
    if case.source is not None:  # the rest is the checkpoint's
        return
    for experts in _below(case.experts, 1):
        local = case.local_experts and tuple(e for e in case.local_experts if e < experts)
        yield {"experts": experts, "top_k": min(case.top_k, experts), "local_experts": local}
    yield from ({"top_k": top_k} for top_k in _below(case.top_k, 1))
    for name in ("hidden", "intermediate"):
        yield from ({name: size} for size in (32, 64, getattr(case, name) // 2) if 32 <= size < getattr(case, name))
    yield from ({"bias": False}, {"weight_format": "plain"}, {"activation": "silu"})
    yield from ({"routing": "uniform"}, {"values": "unit"})


def _below(size: int, least: int) -> list[int]:
    return [each for each in dict.fromkeys((least, least + 1, size // 2, size - 1)) if least <= each < size]
