"""The hashes in a run's `code`: of a file, or of an installed distribution, named by its `.dist-info` folder."""

import base64
import csv
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_UNREADABLE = "unreadable"


def code_hash(path: Path) -> str:
    """It depends on the contents alone, so that two machines with the same code agree."""
    try:
        return _distribution_hash(path) if path.suffix == ".dist-info" else _sha256(path).hex()
    except OSError:
        return _UNREADABLE


def has_changed(path: Path, earlier_hash: str) -> bool:
    return earlier_hash == _UNREADABLE or code_hash(path) != earlier_hash


def target_hashes(code: dict[str, Any]) -> list[str]:
    """Without torch and Triton themselves: a kernel is the same kernel under another build of those."""
    return [
        str(digest)
        for file, digest in code.items()
        if not (file.endswith(".dist-info") and Path(file).name.startswith(("torch-", "triton-")))
    ]


def installed_files() -> dict[str, Path]:
    """Each file that an installer put on `sys.path`, with its distribution's `.dist-info` folder."""
    owners: dict[str, Path] = {}
    for folder in {Path(each).resolve() for each in sys.path}:
        for record in folder.glob("*.dist-info/RECORD"):
            owners |= dict.fromkeys((f"{folder}/{name}" for name, _, _ in _rows(record)), record.parent)
    return owners


def _distribution_hash(info: Path) -> str:
    """RECORD lists each file's hash as it was installed. Only the files that were written since are read."""
    folder, installed_at, total = str(info.parent), (info / "RECORD").stat().st_mtime_ns, hashlib.sha256()
    for name, listed_hash, size in sorted(_rows(info / "RECORD")):
        try:
            status = os.stat(f"{folder}/{name}")
        except FileNotFoundError:
            continue
        if status.st_mtime_ns > installed_at or str(status.st_size) != size:
            listed_hash = "sha256=" + base64.urlsafe_b64encode(_sha256(Path(folder, name))).decode().rstrip("=")
        total.update(f"{name},{listed_hash}\n".encode())
    return total.hexdigest()


def _rows(record: Path) -> Iterator[list[str]]:
    """Name, hash and size. Bytecode, scripts and the installer's own notes differ from one installation to the next."""
    with record.open(newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.reader(file):
            if len(row) == 3 and not row[0].endswith(".pyc") and not row[0].startswith(("..", record.parent.name)):
                yield row


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
