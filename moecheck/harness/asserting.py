"""Assertions that run a target: on one saved case, and on a user's own tensors."""

from dataclasses import replace
from typing import Any

import torch

from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.harness.backward_calls import BackwardCalls
from moecheck.harness.calling import Ended
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.harness.worker import Worker
from moecheck.system.device import pick_device


def assert_passes(target: Any, case: Case, device: str = "auto", repeats: int = 1, timeout: float = 300) -> None:
    """Raise `AssertionError` unless the case passes each time. A skip is no pass, save a clean refusal past a limit.

    A target given by name runs in a process of its own, so that a segfault or a hang fails only this test.
    """
    __tracebackhide__ = True
    if isinstance(target, str):
        with Worker(target, device, timeout) as worker:
            results = [worker.run(case) for _ in range(repeats)]
            contract = Precision.from_dict(worker.info["precision"])
    else:
        target = as_target(target)
        results = [run_case(case, target, pick_device(device)) for _ in range(repeats)]
        contract = target.precision
    for result in results:
        if result.status != "pass" and not (case.past_limit and result.declined):
            raise AssertionError(f"{result.status}: {result.reason}\n{case.to_json()}\ncontract: {contract}")


@torch.inference_mode(False)
def assert_gradients(
    target: Any, problem: Problem, precision: Precision | None = None, base_gradients: bool = False
) -> None:
    """Raise `AssertionError` unless the target's output for `problem` passes, and its gradients along a seeded one.

    The target gets copies of the tensors, and a second call with the tokens in reverse order. `precision` stands in
    place of its own contract.
    """
    __tracebackhide__ = True
    given: Any = as_target(target)
    target = replace(given, precision=precision or given.precision)
    incoming = torch.randn(problem.x.shape, generator=torch.Generator().manual_seed(0)).to(problem.x.device)
    b = BackwardProblem(problem.map(torch.Tensor.detach), incoming.to(problem.x.dtype), base_gradients)
    backwards = torch.arange(problem.tokens - 1, -1, -1, device=problem.x.device)
    try:
        verdict = BackwardCalls([b, replace(b, layer=b.layer.select(backwards))], problem.x.device).run(target)
    except Ended as ended:
        raise AssertionError(f"{ended.status}: {ended.reason}") from None
    if not verdict:
        raise AssertionError(f"{verdict}\ncontract: {target.precision}")
