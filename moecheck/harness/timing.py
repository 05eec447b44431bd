"""Adding the target's speed to a result that passed."""

from dataclasses import replace

import torch

from moecheck.core.target import Target
from moecheck.core.tensors import map_tensors
from moecheck.harness.calling import Clock, Ended, in_target
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.harness.operations import operation_of
from moecheck.records.result import Result
from moecheck.system.stopwatch import FLUSH_BYTES, time_layer


def timed(result: Result, target: Target, device: torch.device, clock: Clock) -> Result:
    """A split or a backward pass gets no time. A timed call whose own output is wrong fails the case."""
    case = result.case
    if not _gets_a_time(result):
        return result
    operation = operation_of(target, case)
    problem = operation.problem(case, device)
    judge = operation.expect(problem, target.precision)

    def attempt(graph: bool) -> Result:
        given = map_tensors(problem, torch.clone)
        try:
            with in_target(device, clock, poisoned=False):
                timing, in_graph, output = time_layer(target.prepare(given), given, device, graph)
            if fault := operation.malformed(output):
                raise Ended("fail", fault, "form")
            verdict = judge(output)
            if not verdict:
                raise Ended(verdict.status, verdict.reason, verdict.cause)
        except Ended as ended:
            reason = f"The first call was right, but not those that were timed. {ended.reason}"
            return Result(case, ended.status, reason, ended.signature, seconds=result.seconds)
        figures = {"microseconds": round(timing.median, 1), "spread": round(timing.spread, 1), "in_graph": in_graph}
        return replace(result, timing=figures)

    eager = attempt(graph=False)
    if eager.status != "pass" or device.type != "cuda":
        return eager
    replayed = attempt(graph=True)
    return replayed if replayed.status == "pass" or target.supports.cuda_graphs else eager


def timing_bytes(result: Result, device: torch.device) -> int:
    """What `timed` needs. It judges on the device even a case that was first judged on the host."""
    if not _gets_a_time(result):
        return 0
    return max(result.estimate_bytes or 0, peak_bytes(result.case, "cpu")) + FLUSH_BYTES * (device.type == "cuda")


def _gets_a_time(result: Result) -> bool:
    return result.status == "pass" and not (result.case.split or result.case.backward) and result.case.tokens > 0
