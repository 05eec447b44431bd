"""Timing targets on one case, each only after the oracle has passed it."""

from dataclasses import dataclass

import torch

from moecheck.core.case import Case
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem
from moecheck.core.stopwatch import Timing, time_layer
from moecheck.core.target import Target
from moecheck.files.building import build
from moecheck.fuzz.calling import out_of_memory
from moecheck.oracle import Expectation, expect
from moecheck.runs.timing import Ceilings


@dataclass(frozen=True)
class Entry:
    status: str  # of the verdict; only a pass has a timing
    reason: str = ""
    timing: Timing | None = None
    in_graph: bool = False  # a target that waits for the device cannot be captured, and is timed eagerly


def measure(
    case: Case, targets: dict[str, Target], device: torch.device, ceilings: Ceilings
) -> tuple[dict[str, Entry], float]:
    """Each target's entry, and the floor in microseconds."""
    p = build(case, device)
    entries = {}
    for name, target in targets.items():
        try:
            if refusal := target.supports.refusal(case):
                raise Unsupported(refusal)
            entries[name] = _measure_one(target, p.map(torch.clone), expect(p, target.precision))
        except Unsupported as error:
            entries[name] = Entry("skip", str(error))
        except Exception as error:
            lack = out_of_memory(error)
            entries[name] = Entry("oom", lack) if lack else Entry("crash", f"{type(error).__name__}: {error}")
    return entries, ceilings.floor(p)


def _measure_one(target: Target, p: Problem, expectation: Expectation) -> Entry:
    timing, in_graph, output = time_layer(target.prepare(p), p, p.x.device)
    verdict = expectation.judge(output)  # of the very call that was timed
    return Entry(verdict.status, verdict.reason, timing if verdict else None, in_graph)
