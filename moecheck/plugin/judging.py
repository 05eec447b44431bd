"""Running a suite's tests in one pytest worker. The target has a process of its own, which it may crash."""

import contextlib
import json
import os
import sys
from typing import Any, Self

import pytest

from moecheck.core.errors import InputError
from moecheck.core.supports import Supports
from moecheck.fuzz.result import Result
from moecheck.fuzz.worker import Worker
from moecheck.plugin.suites import Suite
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
            results = [
                suite.ledger.note(worker.run(case)) for case in suite.cases(test, Supports(**worker.info["supports"]))
            ]
        except InputError as error:
            raise pytest.fail.Exception(showable(str(error)), pytrace=False) from None
        self._news = {"target": suite.target, "results": [result.to_dict() for result in results]}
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
            }
            try:
                self._worker = key, self._stack.enter_context(Worker(suite.target, timeout=suite.timeout, **options))
            except InputError as error:
                self._refusals[suite.target] = str(error)
                raise
        return self._worker[1]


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
        pytest.skip("this standard case has no form for the target's stage")
