"""Running a suite's tests in one pytest worker. The target has a process of its own, which it may crash."""

import contextlib
import json
import os
import sys
from typing import Any, Self

import pytest

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.supports import Supports
from moecheck.harness.worker import Worker
from moecheck.plugin.suites import Suite
from moecheck.records.result import Result
from moecheck.reports.blocks import showable


class Judge:
    """It keeps one target loaded at a time, since each holds a CUDA context."""

    def __init__(self, config: pytest.Config) -> None:
        xdist = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
        self._options = {name: config.getoption(f"moecheck_{name}") for name in ("device", "memory")}
        self._number = int(xdist["workerid"].removeprefix("gw"))
        self._threads = max(1, len(os.sched_getaffinity(0)) // xdist["workercount"])
        self._stack, self._news = contextlib.ExitStack(), dict[str, Any]()
        self._worker: tuple[tuple[str, float], Worker] | None = None
        self._refusals: dict[str, str] = {}
        self._hashes_sent = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, suite: Suite, test: Any) -> None:
        __tracebackhide__ = True
        try:
            worker = self._worker_for(suite)
            results, refused = _results(suite, test, worker)
        except InputError as error:
            raise pytest.fail.Exception(showable(str(error)), pytrace=False) from None
        self._news = {"target": suite.target, "results": [result.to_dict() for result in (*refused, *results)]}
        self._news["kind"] = "given" if isinstance(test, Case) else test[0]
        if len(worker.info["code"]) != self._hashes_sent:
            self._hashes_sent = len(worker.info["code"])
            self._news |= {"info": worker.info, "options": self._options | {"timeout": suite.timeout, "path": sys.path}}
        _conclude(results)

    def take_news(self) -> str:
        """What the last test adds to the run, as JSON; empty if nothing."""
        news, self._news = self._news, {}
        return json.dumps(news) if news else ""

    def _worker_for(self, suite: Suite) -> Worker:
        if suite.target in self._refusals:
            raise InputError(self._refusals[suite.target])
        key = suite.target, suite.timeout
        if self._worker is None or self._worker[0] != key:
            self._stack.close()
            self._worker, self._hashes_sent = None, 0
            options: dict[str, Any] = self._options | {
                "number": self._number,
                "threads": self._threads,
                "path": sys.path,
                "rotate_configs": True,
            }
            try:
                self._worker = key, self._stack.enter_context(Worker(suite.target, timeout=suite.timeout, **options))
            except InputError as error:
                self._refusals[suite.target] = str(error)
                raise
        return self._worker[1]


def _results(suite: Suite, test: Any, worker: Worker) -> tuple[list[Result], list[Result]]:
    """The test's cases are drawn again if the target refuses some for limits that it does not declare.

    The second list holds the results of the cases that were given up for that.
    """
    supports, done = Supports(**worker.info["supports"]), dict[Case, Result]()
    while True:
        cases = list(suite.cases(test, supports))
        done |= {case: suite.ledger.note(worker.run(case, detail="figures")) for case in cases if case not in done}
        limits = {name: value for result in done.values() for name, value in (result.limits or {}).items()}
        if supports == (supports := supports.narrowed(limits)):
            return [done[case] for case in cases], [result for case, result in done.items() if case not in cases]


def _conclude(results: list[Result]) -> None:
    __tracebackhide__ = True
    for result in results:
        if result.is_failure and result.known is None:
            case = json.dumps(result.case.to_dict(brief=True))
            pytest.fail(showable(f"{result.status}: {result.reason}\n{result.case}\n{case}"), pytrace=False)
    for result in results:
        if result.is_failure:
            pytest.xfail(showable(f"known: {result.known}"))
    for result in results:
        if result.status != "pass":
            pytest.skip(showable(f"{result.status}: {result.reason}"))
    if not results:
        pytest.skip("this test has no case for the target's stage and limits")
