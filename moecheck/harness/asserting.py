"""One saved case as a test."""

from typing import Any

from moecheck.core.case import Case
from moecheck.core.precision import Precision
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
