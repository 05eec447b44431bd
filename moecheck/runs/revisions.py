"""Running one command on a git revision of the user's code, in a copy. Their work tree and repository are only read."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import moecheck
from moecheck.core.errors import InputError
from moecheck.records.run_folder import read_description, write_json
from moecheck.system.spawning import module_command

_PATH_OPTIONS = ("--model", "--adapter", "--ledger")
# Set inside a git hook, these would point every command in the copy at the user's own repository.
_OF_THE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_STDERR = 2


@dataclass(frozen=True)
class Repository:
    root: Path
    here: Path  # the current folder, from the root

    @classmethod
    def around_here(cls) -> "Repository":
        root = Path(_git(Path.cwd(), "compare needs a git repository", "rev-parse", "--show-toplevel")).resolve()
        return cls(root, Path.cwd().resolve().relative_to(root))

    def commit(self, revision: str) -> str:
        problem = f"{revision!r} is no revision of this repository"
        return _git(
            self.root, problem, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"
        )

    @property
    def is_dirty(self) -> bool:
        return bool(_git(self.root, "git failed", "--no-optional-locks", "status", "--porcelain", "-uno"))

    def changed(self, base: str, head: str) -> list[str]:
        return _git(self.root, "git failed", "diff", "--name-only", "--no-renames", "-z", base, head).split("\0")[:-1]

    def run(
        self,
        commit: str,
        changed: Sequence[str],
        copy: Path,
        setup: str | None,
        target: str,
        arguments: Sequence[str],
        out: Path,
    ) -> None:
        """Leave the record of `moecheck ARGUMENTS` at that commit in `out`. All output goes to stderr."""
        self._check_out(commit, copy)
        target, borrowed = self._target_in(copy, target)
        (folder := copy / self.here).mkdir(parents=True, exist_ok=True)
        roots = [str(each) for each in dict.fromkeys((folder, copy, copy / "src")) if each.is_dir()]
        path = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
        if setup and (status := subprocess.call(setup, shell=True, cwd=folder, env=_environment(), stdout=_STDERR)):
            raise InputError(f"--setup exited with status {status} at {commit[:12]}")
        command = module_command("moecheck", *_with_whole_paths(arguments), "--target", target, "--out", str(out))
        status = subprocess.call(command, cwd=folder, env=_environment() | {"PYTHONPATH": path}, stdout=_STDERR)
        facts = read_description(out) if (out / "run.json").is_file() else {}
        if facts.get("exit_status") != status:
            raise InputError(f"the run at {commit[:12]} ended with status {status} before it was done; see above")
        notes = [
            *facts.get("notes", ()),
            *[f"{borrowed} is not in this revision, and came from the work tree"] * bool(borrowed),
            *["the work tree had uncommitted changes, which are in neither revision"] * self.is_dirty,
        ]
        own = Path(moecheck.__file__).resolve().parent  # one moecheck must judge both revisions
        code = {Path(file): digest for file, digest in facts["code"].items() if not Path(file).is_relative_to(own)}
        strays = [*self._tracked_among(code), *_other_copies(code, changed, copy)]
        write_json(out / "run.json", facts | {"revision": commit, "notes": notes, "outside_revision": strays})

    def _check_out(self, commit: str, copy: Path) -> None:
        """The copy borrows the repository's objects, so it needs no clone, and a shallow one will do."""
        problem = f"cannot check out {commit[:12]}"
        store = self.root / _git(self.root, problem, "rev-parse", "--git-common-dir")
        hashes = _git(self.root, problem, "rev-parse", "--show-object-format")
        _git(self.root, problem, "init", "--quiet", f"--object-format={hashes}", str(copy))
        (copy / ".git/objects/info/alternates").write_text(f"{store / 'objects'}\n")
        if (store / "shallow").is_file():
            shutil.copy(store / "shallow", copy / ".git")
        _git(copy, problem, "checkout", "--quiet", "--detach", commit)

    def _target_in(self, copy: Path, target: str) -> tuple[str, str]:
        """The target's name from the copy, and its file if that had to be borrowed, as a newly written wrapper is."""
        place, _, attribute = target.rpartition(":")
        if not place.endswith(".py"):
            return target, ""
        if not (file := Path(place).expanduser().resolve()).is_relative_to(self.root):
            return f"{file}:{attribute}", ""
        there, name = copy / file.relative_to(self.root), os.path.relpath(file, self.root / self.here)
        if borrowed := not there.is_file() and file.is_file():
            there.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, there)
        return f"{name}:{attribute}", name * borrowed

    def _tracked_among(self, files: Iterable[Path]) -> list[str]:
        tracked = {self.root / name for name in _git(self.root, "git failed", "ls-files", "-z").split("\0")}
        return sorted(map(str, tracked.intersection(files)))


def _other_copies(code: dict[Path, str], changed: Sequence[str], copy: Path) -> Iterator[str]:
    """Files from outside the copy that go by the name of a changed file, and were loaded in its place."""

    def name(path: Path) -> tuple[str, ...]:
        return path.parts[-2:] if path.stem == "__init__" else path.parts[-1:]

    for file in (copy / each for each in changed if (copy / each).is_file()):
        namesakes = [path for path in code if name(path) == name(file) and not path.is_relative_to(copy.resolve())]
        if namesakes and hashlib.sha256(file.read_bytes()).hexdigest() not in code.values():
            yield str(namesakes[0])


def _with_whole_paths(arguments: Sequence[str]) -> list[str]:
    """Files that the options name are the user's own, and the same for both revisions."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith(_PATH_OPTIONS) else [word])]
    return [
        str(Path(word).resolve()) if before in _PATH_OPTIONS and Path(word).exists() else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _OF_THE_REPOSITORY}
    return kept | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}


def _git(folder: Path, problem: str, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=_environment(), capture_output=True, check=False)
    except FileNotFoundError:
        raise InputError("compare needs git, which was not found") from None
    if done.returncode:
        raise InputError(f"{problem}. {os.fsdecode(done.stderr).strip()}".strip())
    return os.fsdecode(done.stdout).removesuffix("\n")
