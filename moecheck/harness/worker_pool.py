"""Several workers going through one list of cases."""

import contextlib
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from moecheck.core.case import Case
from moecheck.harness.worker import Worker
from moecheck.records.result import Result


def run_in_order(cases: Sequence[Case], first: Worker, helpers: Sequence[Worker]) -> Iterator[Result]:
    """`first` has been started. Each helper starts at its first case, and ends with the last."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in (first, *helpers):
        idle.put(worker)

    def run(case: Case) -> Result:
        worker = idle.get()
        try:
            return worker.run(case)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for helper in helpers:
            stack.push(helper)
        threads = stack.enter_context(ThreadPoolExecutor(1 + len(helpers)))
        try:
            yield from threads.map(run, cases)
        except BaseException:
            for worker in (first, *helpers):
                worker.kill()
            raise
    for helper in helpers:
        first.info["code"] |= helper.info.get("code", {})
