"""Running a campaign: a thread for each worker, all feeding one account and one folder."""

import contextlib
import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol, Self

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.parsing import parse_json
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.resuming import fingerprint, obstacle, saved_cases
from moecheck.fuzz.campaign.scheduler import Scheduler
from moecheck.fuzz.campaign.settings import Settings
from moecheck.fuzz.investigating import investigate
from moecheck.fuzz.neighbours import Run
from moecheck.harness.memory_estimate import most_workers
from moecheck.records.finding import Finding
from moecheck.records.result import Detail, Result
from moecheck.records.run_folder import Record, read_description, read_findings, read_results, write_json


class Runner(Protocol):
    """A `Worker`, or one on another machine."""

    info: dict[str, Any]

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def run(self, case: Case, limit: int | None = None, margin: float = 1, detail: Detail = "cause") -> Result: ...

    def kill(self) -> None: ...


class _Stopped(Exception):
    """The campaign was told to stop, so what a worker now returns means nothing."""


class Campaign:
    """`notify` gets a line of news, on any thread. With `resume` false, a run in the folder is set aside.

    Workers past the first `sure` start only if the device turns out to have room for them.
    """

    def __init__(
        self,
        settings: Settings,
        account: Account,
        record: Record,
        workers: Sequence[Runner],
        resume: bool = True,
        notify: Callable[[str], None] = lambda _: None,
        sure: int | None = None,
    ) -> None:
        self.worker_count = self._sure = min(sure or len(workers), len(workers))
        self.settings, self.account, self.record, self._workers = settings, account, record, workers
        self._resume, self._notify = resume, notify
        self.scheduler: Scheduler | None = None
        self.facts: dict[str, Any] = {}
        self.interrupted = False
        self.error: BaseException | None = None  # what stopped it early, such as a full disk
        self.judged_before, self.seconds = 0, 0.0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._investigating = False
        self._saved: set[Path] = set()

    def run(self, tick: Callable[[], None] = lambda: None) -> None:
        """Until a limit is reached, or Ctrl-C. `tick` is called a few times a second, with the account at rest."""
        self._began = time.monotonic()
        self._deadline = self._began + (self.account.limits.max_time or math.inf)
        threads = [threading.Thread(target=self._work, args=each, daemon=True) for each in enumerate(self._workers)]
        try:
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads):
                time.sleep(0.1)
                with self._lock:
                    self.seconds = time.monotonic() - self._began
                    tick()
        except KeyboardInterrupt:
            self.interrupted = True
        finally:
            self._stop()
            for thread in threads:
                thread.join(10)
        if self.scheduler is not None:
            self._finish(self.scheduler)

    def _stop(self) -> None:
        self._stopping.set()
        for worker in self._workers:
            worker.kill()

    def _work(self, number: int, worker: Runner) -> None:
        while number >= self._sure and self.scheduler is None and not self._stopping.wait(0.05):
            pass
        if number >= self.worker_count:
            return
        try:
            with worker:
                with self._lock:
                    if self._stopping.is_set():
                        return
                    if self.scheduler is None:
                        self._begin(worker.info)
                while self._step(number, worker):
                    pass
        except BaseException as error:
            if not self._stopping.is_set():
                self.error = error
                self._stop()

    def _begin(self, info: dict[str, Any]) -> None:
        """Called by the first worker that is ready, since only a worker can ask the target what it supports."""
        folder, settings = self.record.folder, self.settings
        facts = json.loads(
            json.dumps({"command": "fuzz", "target": settings.target, "settings": settings.to_dict(), **info})
        )
        facts["fingerprint"] = fingerprint(info["code"])
        old = read_description(folder) if self._resume and (folder / "run.json").exists() else None
        why_not = obstacle(old, facts) if old else ""
        if why_not or old is None:
            old = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "code": {}}
            old["seed"] = settings.seed if settings.seed is not None else secrets.randbelow(10**9) * settings.steer
        if type(old.get("seed")) is not int:
            raise InputError(f"seed in {folder / 'run.json'} must be an integer")
        facts |= {"seed": old["seed"], "started": old.get("started"), "code": old["code"] | facts["code"]}
        facts["settings"]["seed"], facts["max_cases"] = old["seed"], self.account.limits.max_cases
        room = most_workers(info["device_type"], info["memory"])
        self.worker_count = max(self._sure, min(len(self._workers), room))
        scheduler = Scheduler(settings, old["seed"], info, self.worker_count, self.account)

        done: set[Case] = set()
        if "settings" in old:
            done = self._take_up(scheduler)
            self._notify(f"resuming {folder} after {self.account.tally.total} cases")
        else:
            self.record.start_afresh()
            if self.record.moved_to:
                self._notify(f"the run in {folder} is now in {self.record.moved_to}" + f": {why_not}" * bool(why_not))
        examples = (entry.case for entry in self.account.ledger.entries if entry.case)
        first = dict.fromkeys((*saved_cases(folder), *examples))
        scheduler.first += [(case, None) for case in first if case not in done]
        self.facts, self.scheduler = facts, scheduler
        self.record.describe(facts)
        # A campaign that is shorter than the workers' start still gets to run some cases.
        self._deadline = max(self._deadline, time.monotonic() + min(2, self.account.limits.max_time or 0))

    def _take_up(self, scheduler: Scheduler) -> set[Case]:
        """Read the run so far. Returns the saved cases that it has already run."""
        folder, findings, done = self.record.folder, self.account.findings, set()
        self.record.mend()
        saved = list(read_findings(folder))
        findings.found = [each for each in saved if each.investigated]
        for result in read_results(folder):
            scheduler.observe(self.account.add(result))
            if result.index is None:
                done.add(result.case)
            else:
                scheduler.numbers.mark_done(result.index)
        findings.found = [each for each in findings.found if each.cases]  # the ledger may since have learned of some
        self._saved = {
            self.record.failure_path(each) for each in (*findings.found, *(e for e in saved if not e.investigated))
        }
        self.judged_before = self.account.tally.judged
        for path in sorted(folder.glob("running/*.json")):
            with contextlib.suppress(InputError, KeyError, TypeError):  # a power cut can leave it empty
                running = parse_json(path.read_bytes(), str(path))
                case, index = Case.from_dict(running["case"]), running["index"]
                if index is not None and not scheduler.numbers.is_done(index):
                    scheduler.numbers.mark_done(index)
                    scheduler.first.append((case, index))
        return done

    def _step(self, number: int, worker: Runner) -> bool:
        """Investigate a failure, or run one case. False when there is no more to do."""
        scheduler, findings, limits = self.scheduler, self.account.findings, self.account.limits
        assert scheduler is not None
        with self._lock:
            enough = limits.max_findings and len(findings.found) + bool(findings.waiting) >= limits.max_findings
            if enough:
                self._deadline = min(self._deadline, time.monotonic())
            # Past the deadline, all findings together get the time of two.
            seconds = min(limits.shrink_time, self._deadline + 2 * limits.shrink_time - time.monotonic())
            has_time = seconds > limits.shrink_time / 8 or not limits.shrink_time
            suspect = findings.waiting[0] if findings.waiting and has_time and not self._investigating else None
            self._investigating |= suspect is not None
            job = None if suspect or time.monotonic() >= self._deadline else scheduler.next(number)

        def run(case: Case, detail: Detail, index: int | None = None) -> Result:
            note = self.record.folder / "running" / f"{number}.json"
            write_json(note, {"target": self.settings.target, "index": index, "case": case.to_dict()})
            result = worker.run(case, scheduler.limit, scheduler.margin, detail)
            if self._stopping.is_set():
                raise _Stopped
            return replace(result, index=index)

        if suspect:
            self._investigate(suspect, run, seconds)
        elif job:
            self._keep(run(job[0], "cause", job[1]), worker.info["code"])
        (self.record.folder / "running" / f"{number}.json").unlink(missing_ok=True)
        return bool(suspect or job)

    def _keep(self, result: Result, code: dict[str, str]) -> None:
        assert self.scheduler is not None
        with self._lock:
            result = self.account.add(result)
            if not code.keys() <= self.facts["code"].keys():
                self.facts["code"] = code | self.facts["code"]
                self.record.describe(self.facts)
            self.record.append(result)
            self.scheduler.observe(result)

    def _investigate(self, suspect: Finding, run: Run, seconds: float) -> None:
        assert self.scheduler is not None
        failure = suspect.result
        if not any(each.covers(failure.case) for each in self.account.findings.found):
            self._notify(f"{failure.status} at {time.monotonic() - self._began:.1f} s, shrinking: {failure.case}")
        finding = investigate(suspect, run, seconds, self.scheduler.supports, tuple(self.account.findings.found))
        with self._lock:
            self.account.findings.settle(finding)
            self._investigating = False
            self._save_findings()

    def _save_findings(self) -> None:
        paths = {self.record.save_finding(each, self.settings.target) for each in self.account.findings.found}
        for absorbed in self._saved - paths:
            absorbed.unlink(missing_ok=True)
        self._saved = paths

    def _finish(self, scheduler: Scheduler) -> None:
        self.account.findings.settle_unshrunk()
        finished = self.error is None and not self.interrupted
        if not finished:
            self.account.gaps.append("The campaign was stopped early. The same --out resumes it.")
        try:
            self._save_findings()
            scheduler.survey()
            ending = {"seconds": round(self.seconds, 1), "finished": finished}
            self.record.describe(self.facts | self.account.to_dict() | ending)
        except OSError as error:
            self.error = self.error or error
