"""The files that a run leaves under `--out`. docs/cases.md describes them."""

import itertools
import json
from pathlib import Path
from typing import Any

from moecheck.core.case import Case, parse_json
from moecheck.core.errors import InputError
from moecheck.fuzz.result import Result

FORMAT_VERSION = 1
_PARTS = ("run.json", "results.jsonl", "failures")
_MAX_CASE_BYTES = 2**22


class Record:
    """A run's folder. An earlier run in it is moved to `earlier/1`, `earlier/2` and so on, never overwritten."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.moved_to = folder, None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if present := [folder / name for name in _PARTS if (folder / name).exists()]:
                places = (folder / "earlier" / str(n) for n in itertools.count(1))
                self.moved_to = next(place for place in places if not place.exists())
                self.moved_to.mkdir(parents=True)
                for path in present:
                    path.rename(self.moved_to / path.name)
            (folder / "results.jsonl").touch()
        except OSError as error:
            raise InputError(f"cannot keep a run in {folder}: {error.strerror}") from error

    def describe(self, facts: dict[str, Any]) -> None:
        _write(self.folder / "run.json", {"version": FORMAT_VERSION, **facts})

    def append(self, result: Result) -> None:
        with (self.folder / "results.jsonl").open("a") as file:
            file.write(json.dumps(result.to_dict()) + "\n")

    def save_failure(self, shrunk: Result, original: Case, target: str) -> Path:
        path = self.folder / "failures" / f"{shrunk.case.id}.json"
        path.parent.mkdir(exist_ok=True)
        _write(
            path, {"version": FORMAT_VERSION, "target": target, **shrunk.to_dict(), "shrunk_from": original.to_dict()}
        )
        return path


def read_case(path: Path) -> tuple[Case, str | None]:
    """The case in a failure file or a bare case file, and the target that the file names, if any."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_CASE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(text) > _MAX_CASE_BYTES:
        raise InputError(f"{path} is over {_MAX_CASE_BYTES >> 20} MiB, so it is no case file")
    data = parse_json(text, str(path))
    if isinstance(data, dict) and "case" in data:
        return Case.from_dict(data["case"]), str(data["target"]) if "target" in data else None
    return Case.from_dict(data), None


def _write(path: Path, data: dict[str, Any]) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(data, indent=2) + "\n")
    draft.replace(path)
