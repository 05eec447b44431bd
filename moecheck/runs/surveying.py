"""A campaign for each back end of an engine. Each runs as a command of its own, so that none can spoil the next."""

import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moecheck.records.finding import Finding
from moecheck.records.ledger import SHIPPED, Ledger, ships_with
from moecheck.records.result import FAILURES
from moecheck.records.run_folder import read_description, read_results, read_saved_failures
from moecheck.system.spawning import ending, module_command


@dataclass(frozen=True)
class BackEnd:
    name: str  # also of its folder
    target: str
    refusal: str = ""  # why it cannot run here, if that is known beforehand


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # passes, fails, no pass or cannot run
    counts: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # one for each finding, or else why it is no pass


def surveyed(back_end: BackEnd, folder: Path, options: Sequence[str]) -> Outcome:
    """`options` are those of `moecheck fuzz`. A run that is in the folder goes on, and its findings get drafts."""
    if back_end.refusal:
        return Outcome(back_end.name, "cannot run", remarks=(back_end.refusal,))
    run, target = folder / back_end.name, f"--target={back_end.target}"
    before = _last_described(run)
    ran = _command("fuzz", target, f"--out={run}", *options)
    cause = ran.stderr.rpartition("error: ")[2].strip().splitlines()[-1:] if ran.returncode == 2 else []
    if _last_described(run) == before:  # no worker got ready
        status = "cannot run" if cause else "no pass"
        return Outcome(back_end.name, status, remarks=tuple(cause or [f"it {ending(ran.returncode)}"]))
    counts = dict(Counter(result.status for result in read_results(run)))
    if ran.returncode == 0:
        return Outcome(back_end.name, "passes", counts)
    if not counts.keys() & set(FAILURES):
        complaints = read_description(run).get("complaints") or cause or [f"it {ending(ran.returncode)}"]
        return Outcome(back_end.name, "no pass", counts, tuple(complaints))
    ledger = SHIPPED if ships_with(back_end.target) else None
    drafted = _command("draft", str(run), target, *[f"--ledger={ledger}"] * bool(ledger))
    known = Ledger.named(ledger, back_end.target)
    remarks = [_in_words(finding, known) for _, finding in read_saved_failures(run)]
    remarks += [f"its drafts could not be written: {drafted.stderr.strip()[-200:]}"] * bool(drafted.returncode)
    return Outcome(back_end.name, "fails", counts, tuple(dict.fromkeys(remarks)))


def _last_described(run: Path) -> int | None:
    path = run / "run.json"
    return path.stat().st_mtime_ns if path.exists() else None


def _command(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(module_command("moecheck", *arguments), capture_output=True, text=True, errors="replace")


def _in_words(finding: Finding, ledger: Ledger) -> str:
    if known := next((each for each in ledger.entries if each.excuses(finding.result)), None):
        return f"known: {known.name}"
    return "NEW: " + "; ".join(filter(None, [finding.result.signature, finding.condition or str(finding.result.case)]))
