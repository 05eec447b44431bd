"""Deciding whether a folder's run can go on, and what it has left to do."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moecheck.core.case import Case
from moecheck.records.code_hashes import has_changed, target_hashes
from moecheck.records.run_folder import read_case


def obstacle(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Why the results of the run that `old` describes would not hold for this one; empty if they would."""
    if (
        old.get("command") != "fuzz"
        or not isinstance(old.get("settings"), dict)
        or not isinstance(old.get("code"), dict)
    ):
        return "it is no campaign"
    for name, value in new["settings"].items():
        if old["settings"].get(name) != value and not (name == "seed" and value is None):
            return f"its {name} was different"
    for name in ("device", "versions", "supports", "commit", "target_notes", "precision"):
        if old.get(name) != new.get(name):
            return f"its {name} differed"
    for file, digest in old["code"].items():
        if has_changed(Path(file), digest):
            return f"{Path(file).name.removesuffix('.dist-info')} has changed"
    return "" if old.get("fingerprint") == new["fingerprint"] else "it loaded other code"


def fingerprint(code: dict[str, str]) -> str:
    """Of the files that loading the target reads, wherever they lie."""
    return hashlib.sha256("".join(sorted(target_hashes(code))).encode()).hexdigest()[:16]


def saved_cases(folder: Path) -> Iterator[Case]:
    """The failures of this run and of earlier ones in the folder, the latest first."""
    earlier = sorted(folder.glob("earlier/*"), key=lambda path: (len(path.name), path.name), reverse=True)
    return (read_case(path)[0] for run in (folder, *earlier) for path in sorted(run.glob("failures/*.json")))


class Numbers:
    """The case numbers of one shard that are still to run. It keeps only the gaps among those done."""

    def __init__(self, shard: tuple[int, int]) -> None:
        self._next, self._step = shard[0] - 1, shard[1]
        self._ahead: set[int] = set()

    def mark_done(self, index: int) -> None:
        if index >= self._next:
            self._ahead.add(index)
        while self._next in self._ahead:
            self._ahead.remove(self._next)
            self._next += self._step

    def is_done(self, index: int) -> bool:
        return index < self._next or index in self._ahead

    def take(self, below: int | None) -> int | None:
        index = self._next
        if below is not None and index >= below:
            return None
        self.mark_done(index)
        return index
