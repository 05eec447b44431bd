"""A memory budget that processes on one machine share, so that test workers can use one card together."""

import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from moecheck.core.errors import InputError

# The rest is for the allocator's slack, each process's CUDA context, and whatever else runs on the machine.
SHARE_OF_FREE = 0.7
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


class TooLarge(Exception):
    """The work could not fit even with the whole budget to itself."""


def format_bytes(size: float) -> str:
    unit = next((unit for unit in "TGMK" if size >= _UNITS[unit]), "")
    return f"{size / _UNITS[unit]:.1f} {unit}iB" if unit else f"{size:.0f} B"


def parse_bytes(text: str) -> int:
    """`2GiB`, `512M` or `1.5 GB`; every unit is a power of 1,024."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise InputError(f"{text!r} is not a size such as 2GiB")
    return int(float(found[1]) * _UNITS[found[2]])


def free_bytes(device: torch.device) -> int:
    """What is free on that device now. On the host, a container's limit counts."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for limit_file, used_file in _CGROUP_FILES:
        try:
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in (limit_file, used_file))
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        free = min(free, limit - used + _reclaimable(Path("/sys/fs/cgroup", limit_file).parent))
    return free


def _reclaimable(cgroup: Path) -> int:
    """A cgroup's usage counts file caches, which the kernel drops when memory is wanted."""
    lines = (line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return sum(int(value) for name, value in lines if name in ("inactive_file", "active_file"))


@dataclass(frozen=True)
class MemoryBudget:
    """`limit` bytes, divided first come, first served among the processes that name the same `ledger` file."""

    limit: int
    ledger: Path

    @classmethod
    def of(cls, device: torch.device, limit: int | None = None, ledger: Path | None = None) -> "MemoryBudget":
        """By default a share of what is free now, shared with this user's other processes on that device."""
        if ledger is None:
            name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "host"
            ledger = Path(tempfile.gettempdir(), f"moecheck-{os.getuid()}-{name}.json")
        return cls(int(SHARE_OF_FREE * free_bytes(device)) if limit is None else limit, ledger)

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait until `size` bytes fit beside all who asked earlier, and hold them."""
        if size > self.limit:
            raise TooLarge(f"needs {format_bytes(size)}; the memory budget is {format_bytes(self.limit)}")
        ticket = uuid.uuid4().hex
        with self._queue() as queue:
            queue[ticket] = (os.getpid(), size)
        try:
            while self._bytes_ahead(ticket) + size > self.limit:
                time.sleep(0.05)
            yield
        finally:
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()  # or the next holder would find the bytes in this process's cache
            with self._queue() as queue:
                queue.pop(ticket, None)

    def _bytes_ahead(self, ticket: str) -> int:
        with self._queue() as queue:
            earlier = list(queue)[: list(queue).index(ticket)] if ticket in queue else []
            return sum(queue[other][1] for other in earlier)

    @contextmanager
    def _queue(self) -> Iterator[dict[str, tuple[int, int]]]:
        """The live processes' tickets in order of arrival, locked, and saved afterwards."""
        with FileLock(self.ledger.with_suffix(".lock")):
            try:
                saved = json.loads(self.ledger.read_text())
            except (FileNotFoundError, ValueError):  # the first user, or a writer that was killed
                saved = {}
            queue = {ticket: (pid, size) for ticket, (pid, size) in saved.items() if _is_alive(pid)}
            yield queue
            self.ledger.write_text(json.dumps(queue))


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
