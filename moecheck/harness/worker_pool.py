"""Several workers going through one list of cases."""

import contextlib
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from moecheck.core.case import FLAGS, LISTED, Case
from moecheck.harness.worker import Worker
from moecheck.records.result import Result


def run_in_order(cases: Sequence[Case], first: Worker, helpers: Sequence[Worker]) -> Iterator[Result]:
    """`first` has been started. Each helper starts at its first case, and ends with the last.

    On a GPU, one case of each family of kernels comes first. The workers then compile different kernels, on a core
    each, and the other cases find theirs in the cache.
    """
    first_of = {_family(case): case for case in reversed(cases)}
    compiles = first.info["device_type"] == "cuda" and bool(helpers)
    order = sorted(range(len(cases)), key=lambda n: compiles and first_of[_family(cases[n])] != cases[n])
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in (first, *helpers):
        idle.put(worker)

    def run(case: Case) -> Result:
        worker = idle.get()
        try:
            return worker.run(case, detail="figures")
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for helper in helpers:
            stack.push(helper)
        threads = stack.enter_context(ThreadPoolExecutor(1 + len(helpers)))
        try:
            futures = {number: threads.submit(run, cases[number]) for number in order}
            yield from (futures.pop(number).result() for number in range(len(cases)))
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            for worker in (first, *helpers):
                worker.kill()
            raise
    for helper in helpers:
        first.info["code"] |= helper.info.get("code", {})


def _family(case: Case) -> tuple[object, ...]:
    """Triton compiles anew for each dtype, each constant, and each size that is a multiple of 16 or is not."""
    sizes = (bool(case.ranks), case.hidden % 16 == 0, case.intermediate // case.tp % 16 == 0)
    return *(getattr(case, name) for name in (*LISTED, *FLAGS)), *sizes
