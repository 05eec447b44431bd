"""The files that a run leaves under `--out`. docs/cases.md describes them."""

import contextlib
import itertools
import json
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from moecheck.core.case import Case
from moecheck.core.conditions import check_condition
from moecheck.core.errors import InputError
from moecheck.core.parsing import parse_json
from moecheck.records.finding import Finding
from moecheck.records.result import Result

_Line = TypeVar("_Line")

FORMAT_VERSION = 1
_PARTS = ("run.json", "results.jsonl", "results.torn", "failures", "profiles", "running")
_MAX_FILE_BYTES = 2**22
# Profiles are kept of the first passes, of each that uses more of its budget than any before, and of some failures.
_FIRST_PASSES, _OF_EACH_FAILURE, _MOST_PROFILES = 64, 8, 400


class Record:
    """A run's folder, held by one command at a time. Use it in a `with` block."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.results = folder, folder / "results.jsonl"
        self.moved_to: Path | None = None
        self._lock = FileLock(folder / ".lock", timeout=0, thread_local=False)
        self._profiles: Counter[tuple[str, str]] = Counter()
        self._most_used = 0.0

    def __enter__(self) -> Self:
        if stranger := _first_stranger(self.folder):
            raise InputError(f"{stranger} is no part of a run, and a run there would move it. Give another --out")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another moecheck is writing to {self.folder}") from None
        except OSError as error:
            raise InputError(f"cannot keep a run in {self.folder}: {error.strerror}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def start_afresh(self) -> None:
        """An earlier run is moved to `earlier/1`, `earlier/2` and so on, never overwritten."""
        if present := [self.folder / name for name in _PARTS if (self.folder / name).exists()]:
            self.moved_to = set_aside(self.folder, present)
        self.results.touch()

    def describe(self, facts: dict[str, Any]) -> None:
        write_json(self.folder / "run.json", {"version": FORMAT_VERSION, **facts})

    def append(self, result: Result) -> None:
        with self.results.open("a") as file:
            file.write(json.dumps(_without_profile(result)) + "\n")
        if result.profile and self._is_worth_drawing(result):
            write_json(profile_path(self.folder, result.key), result.profile, indent=None)

    def _is_worth_drawing(self, result: Result) -> bool:
        kind, used = (result.status, result.signature), result.budget_used or 0
        if result.status == "pass":
            worth = self._profiles[kind] < _FIRST_PASSES or used > self._most_used
            self._most_used = max(self._most_used, used)
        else:
            worth = self._profiles[kind] < _OF_EACH_FAILURE
        if worth := worth and self._profiles.total() < _MOST_PROFILES:
            self._profiles[kind] += 1
        return worth

    def mend(self) -> None:
        """Move a last line that was cut short to `results.torn`, so that the next result starts a line."""
        with self.results.open("a+b") as file:
            file.seek(start := max(0, file.seek(0, os.SEEK_END) - _MAX_FILE_BYTES))
            whole, newline, torn = file.read().rpartition(b"\n")
            if torn:
                with (self.folder / "results.torn").open("ab") as aside:
                    aside.write(torn + b"\n")
                file.truncate(start + len(whole + newline))

    def failure_path(self, finding: Finding) -> Path:
        return self.folder / "failures" / f"{finding.result.key}.json"

    def save_finding(self, finding: Finding, target: str) -> Path:
        path = self.failure_path(finding)
        facts = {"shrunk_from": finding.original.to_dict(), "cases": finding.cases, "runs": finding.runs}
        facts |= {
            "failed": finding.failed,
            "flaky": finding.flaky,
            "investigated": finding.investigated,
            "condition": finding.condition,
            "conditions": finding.conditions,
            "seen_as": finding.seen_as,
            "members": finding.members,
            "pytest": regression_test(finding, target),
        }
        write_json(path, {"version": FORMAT_VERSION, **_without_profile(finding.result), "target": target, **facts})
        return path


def _first_stranger(folder: Path) -> Path | None:
    """Something of the user's own under a name that a run uses. Cases under `failures/` are welcome: they run first."""
    with contextlib.suppress(InputError):
        if "target" in read_description(folder):
            return None
    for path in (folder / name for name in _PARTS if (folder / name).exists()):
        if path.name == "failures" and path.is_dir():
            with contextlib.suppress(InputError):
                for file in path.iterdir():
                    read_case(file)
                continue
        if path.name != "results.jsonl" or path.stat().st_size:  # a run may be stopped before it describes itself
            return path
    return None


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    places = (folder / "earlier" / str(n) for n in itertools.count(1))
    (place := next(place for place in places if not place.exists())).mkdir(parents=True)
    for path in paths:
        path.rename(place / path.name)
    return place


def _without_profile(result: Result) -> dict[str, Any]:
    return {name: value for name, value in result.to_dict().items() if name != "profile"}


def profile_path(folder: Path, key: str) -> Path:
    return folder / "profiles" / f"{key}.json"


def read_profile(folder: Path, key: str) -> dict[str, Any] | None:
    """None for most cases, since a run keeps only some."""
    if not (path := profile_path(folder, key)).is_file():
        return None
    if not isinstance(profile := parse_json(read_small_file(path, "profile"), str(path)), dict):
        raise InputError(f"{path} must be an object")
    return profile


def replay_command(path: Path, target: str) -> str:
    return shlex.join(["moecheck", "replay", str(path), "--target", target])


def regression_test(finding: Finding, target: str) -> str:
    """A test to paste. All that came from outside is in it as a literal."""
    case = finding.result.case
    repeats = f", repeats={4 * finding.runs // finding.failed}" * finding.flaky
    return (
        f"def test_moecheck_{case.id}():\n"
        "    import moecheck\n\n"
        f"    case = moecheck.Case.from_dict({case.to_dict(brief=True)!r})\n"
        f"    moecheck.assert_passes({target!r}, case{repeats})\n"
    )


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    facts = parse_json(read_small_file(path, "run's description"), str(path))
    if not isinstance(facts, dict) or facts.get("version") != FORMAT_VERSION:
        raise InputError(f"{path} must be an object with version {FORMAT_VERSION}")
    return facts


def read_results(folder: Path) -> Iterator[Result]:
    return read_lines(folder, lambda line, _: Result.from_dict(parse_json(line, "it")))


def read_lines(folder: Path, convert: Callable[[bytes, int], _Line]) -> Iterator[_Line]:
    """Of `results.jsonl`, one at a time, with their offsets. A last line that was cut short is no result."""
    path, end = folder / "results.jsonl", 0
    with path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_FILE_BYTES), b""), 1):
            end += len(line)
            if line.isspace() or (not line.endswith(b"\n") and len(line) < _MAX_FILE_BYTES):
                continue
            try:
                yield convert(line, end - len(line))
            except InputError as error:
                raise InputError(f"line {number} of {path}: {error}") from None


def read_findings(folder: Path) -> Iterator[Finding]:
    """Those saved under `failures/`, with no cases counted yet."""
    return (replace(finding, cases=0, members=()) for _, finding in read_saved_failures(folder))


def read_saved_failures(folder: Path) -> Iterator[tuple[Path, Finding]]:
    for path in sorted((folder / "failures").glob("*.json")):
        data = parse_json(read_small_file(path, "failure"), str(path))
        if not isinstance(data, dict) or "status" not in data:
            continue  # a bare case that the user put there
        try:
            result, runs, failed = Result.from_dict(data), data.get("runs", 1), data.get("failed", 1)
            if path.stem != result.key:  # the file of a run with one target names it, though its results do not
                result = replace(result, target=None)
            if type(runs) is not int or type(failed) is not int or not 1 <= failed <= runs:
                raise InputError("failed must be a count from 1 to runs")
            original = Case.from_dict(data.get("shrunk_from", data["case"]))
            cases = data["cases"] if type(data.get("cases")) is int else 1
            yield (
                path,
                Finding(result, original, cases, runs, failed, bool(data.get("investigated")), **_grouping(data)),
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _grouping(data: dict[str, Any]) -> dict[str, Any]:
    """The fields of a failure file that say which cases belong to it. Files of the first release have none."""
    lists = {name: data.get(name, []) for name in ("members", "seen_as", "conditions")}
    if not all(isinstance(each, list) for each in lists.values()):
        raise InputError("members, seen_as and conditions must be lists")
    for condition in lists["conditions"]:
        if not isinstance(condition, dict):
            raise InputError("each of conditions must be an object")
        check_condition(condition, "conditions", "the failure")
    return {
        "condition": str(data.get("condition", "")),
        "conditions": tuple(lists["conditions"]),
        "members": tuple(map(str, lists["members"])),
        "seen_as": tuple(map(str, lists["seen_as"])),
    }


def read_case(path: Path) -> tuple[Case, str | None]:
    """The case in a failure file or a bare case file, and the target that the file names, if any."""
    data = parse_json(read_small_file(path, "case file"), str(path))
    try:
        if isinstance(data, dict) and "case" in data:
            return Case.from_dict(data["case"]), str(data["target"]) if "target" in data else None
        return Case.from_dict(data), None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_small_file(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, so it is no {what}")
    return content


def write_json(path: Path, data: dict[str, Any], indent: int | None = 2) -> None:
    """The file is whole or as it was, whenever the writer is stopped."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.moecheck-draft")
    draft.write_text(json.dumps(data, indent=indent) + "\n")
    draft.replace(path)
