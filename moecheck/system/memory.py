"""A memory budget that processes on one machine share, so that test workers can use one card together."""

import contextlib
import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from moecheck.system.host import SHARE_OF_FREE, format_bytes, free_host_bytes

_KEPT_BYTES = 2**26


class TooLarge(Exception):
    """The work could not fit even with the whole budget to itself."""


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()


def release_cache() -> None:
    """Give back what torch keeps on the card, so that others find it. A little stays: freeing waits for the card."""
    held = torch.cuda.memory_stats_as_nested_dict()
    if held and held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"] > _KEPT_BYTES:
        torch.cuda.empty_cache()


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

    def require(self, size: int) -> None:
        if size > self.limit:
            raise TooLarge(f"needs {format_bytes(size)}; the memory budget is {format_bytes(self.limit)}")

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait until `size` bytes fit beside all who asked earlier, and hold them."""
        self.require(size)
        ticket = uuid.uuid4().hex
        with self._queue() as queue:
            ahead = sum(held for _, held in queue.values())
            queue[ticket] = (os.getpid(), size)
        try:
            while ahead + size > self.limit:
                time.sleep(0.05)
                ahead = self._bytes_ahead(ticket)
            yield
        finally:
            if torch.cuda.is_initialized():
                with contextlib.suppress(RuntimeError):  # the target may have left the device unusable
                    release_cache()
            with self._queue() as queue:
                queue.pop(ticket, None)

    def _bytes_ahead(self, ticket: str) -> int:
        with self._queue() as queue:
            earlier = list(queue)[: list(queue).index(ticket)] if ticket in queue else []
            return sum(queue[other][1] for other in earlier)

    @contextlib.contextmanager
    def _queue(self) -> Iterator[dict[str, tuple[int, int]]]:
        """The live processes' tickets in order of arrival, locked, and saved afterwards."""
        with FileLock(self.ledger.with_suffix(".lock")).acquire(poll_interval=0.001):
            try:
                saved = json.loads(self.ledger.read_text())
            except (FileNotFoundError, ValueError):  # the first user, or a writer that was killed
                saved = {}
            queue = {
                ticket: (pid, size) for ticket, (pid, size) in saved.items() if pid == os.getpid() or _is_alive(pid)
            }
            yield queue
            self.ledger.write_text(json.dumps(queue))


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
