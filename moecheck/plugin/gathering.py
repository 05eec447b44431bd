"""Joining the results of all pytest workers into one run, with one list of findings."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.supports import Supports
from moecheck.fuzz.investigating import findings_among
from moecheck.harness.worker import Worker
from moecheck.records.finding import Finding
from moecheck.records.result import Result
from moecheck.records.run_folder import Record, replay_command
from moecheck.records.tally import Tally
from moecheck.reports.blocks import showable
from moecheck.runs.declared import declared_features, unjudged

_MIN_JUDGED = 0.9


@dataclass
class _OfTarget:
    results: list[Result] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    info: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    kinds: set[str] = field(default_factory=set)  # of its tests: standard, declared, fuzz or given

    @property
    def supports(self) -> Supports:
        return Supports(**self.info["supports"]).narrowed(self.tally.limits)

    def notes(self) -> list[str]:
        features = declared_features(self.supports) if "declared" in self.kinds else []
        return [*unjudged(features, self.results, self.info["device_type"]), *self.tally.notes()]


class Gathering:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._started = folder, datetime.now(UTC).isoformat(timespec="seconds")
        self._targets: dict[str, _OfTarget] = {}
        self._devices: set[str] = set()
        self._code: dict[str, str] = {}
        self.gaps: list[str] = []  # reasons why the run is not whole

    def add(self, text: str) -> None:
        news = json.loads(text)
        mine = self._targets.setdefault(news["target"], _OfTarget())
        if "info" in news:
            mine.info, mine.options = news["info"], news["options"]
            self._devices.add(mine.info["device"])
            self._code |= mine.info["code"]
        mine.kinds.add(news["kind"])
        for result in map(Result.from_dict, news["results"]):
            mine.results.append(result)
            mine.tally.add(result)

    def finish(self, stopped: bool, shrink_seconds: float) -> tuple[list[str], bool]:
        """The lines of a summary, and whether enough was judged and recorded for a pass."""
        complaints = [*self.gaps[:3], *["No test of a moecheck suite gave a result."] * (not self._targets)]
        shortfalls = {
            target: mine.tally.shortfall(_MIN_JUDGED, may_be_empty=mine.kinds == {"given"})
            for target, mine in self._targets.items()
        }
        complaints += [f"{target}: {shortfall}" for target, shortfall in shortfalls.items() if shortfall]
        lines = []
        for target, mine in self._targets.items():
            lines.append(f"{target}: {mine.tally}, on {mine.info['device']}")
            lines.append(f"  Precision contract: {Precision.from_dict(mine.info['precision'])}.")
            lines += [f"  {kernel}: judged with {'; '.join(each)}" for kernel, each in mine.tally.configs.items()]
            lines += [f"  {note}" for note in mine.notes()]
            lines += [f"  {status} ×{times}: {reason}" for (status, reason), times in mine.tally.reasons.most_common()]
        try:
            if self._folder or any(mine.tally.failures for mine in self._targets.values()):
                with Record(self._folder or Path(tempfile.mkdtemp(prefix="moecheck-"))) as record:
                    self._write(record, complaints, stopped)
                    lines += self._findings(record, shrink_seconds)
                lines.append(f"The run is in {record.folder}, for `moecheck report`.")
        except (InputError, OSError) as error:
            complaints.append(f"The run could not be kept: {error}")
        return [showable(line) for line in lines + [f"NO PASS  {each}" for each in complaints]], not complaints

    def _write(self, record: Record, complaints: list[str], stopped: bool) -> None:
        record.start_afresh()
        tally = Tally()
        for target, mine in sorted(self._targets.items()):
            if len(self._targets) > 1:
                mine.results = [replace(result, target=target) for result in mine.results]
            for result in sorted(mine.results, key=lambda each: each.case.id):  # workers finish in any order
                record.append(result)
                tally.add(result)
        infos = [mine.info for _, mine in sorted(self._targets.items())]
        facts: dict[str, Any] = {
            "command": "pytest",
            "target": ", ".join(sorted(self._targets)),
            "started": self._started,
        }
        facts |= {**next(iter(infos), {}), "device": ", ".join(sorted(self._devices)), "code": self._code}
        if len(infos) > 1:
            del facts["supports"], facts["precision"]
            facts["precisions"] = {target: mine.info["precision"] for target, mine in sorted(self._targets.items())}
        facts["notes"] = [
            f"{target}: " * (len(infos) > 1) + note for target, mine in self._targets.items() for note in mine.notes()
        ]
        facts["configs"] = tally.configs
        facts |= {"seed": None, "cases": tally.total, "counts": tally.counts, "complaints": complaints}
        facts |= {"target_notes": [note for info in infos for note in info["target_notes"]], "finished": not stopped}
        record.describe(facts | {"exit_status": 1 if tally.failures else 2 if complaints or stopped else 0})

    def _findings(self, record: Record, seconds: float) -> Iterator[str]:
        for target, mine in self._targets.items():
            for finding in _shrunk(target, mine, seconds) if mine.tally.failures else ():
                named = replace(finding, result=replace(finding.result, target=mine.results[0].target))
                yield f"{finding.result.status.upper()}  {target}  {finding.result.case}    ×{finding.cases}"
                if finding.condition:
                    yield f"  It {finding.condition}."
                yield f"  {finding.result.reason}"
                yield f"  {replay_command(record.save_finding(named, target), target)}"


def _shrunk(target: str, mine: _OfTarget, seconds: float) -> list[Finding]:
    with contextlib.ExitStack() as stack:
        stack.push(worker := Worker(target, echo=0, **mine.options))  # which starts only if it is used
        return findings_among(mine.results, worker.run_for, mine.supports, seconds)
