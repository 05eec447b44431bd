"""Measuring the memory that a process uses on its device."""

import contextlib
import ctypes
import gc
import os
import re
from pathlib import Path

import torch

from moecheck.system.memory import release_cache


class MemoryMeter:
    """On a GPU it reads torch's allocator, and on a CPU the process's resident size.

    Freed pages that malloc was told to keep are left with it, since fresh ones cost more than a small case's work.
    A peak below that much may therefore be an earlier case's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, 0
        self._kept = int(os.environ.get("MALLOC_TRIM_THRESHOLD_", "0"))

    def settle(self, fully: bool = False) -> int:
        """Free what can be freed, start a new measurement, and say how much is still held."""
        gc.collect()
        if self._device.type == "cuda":
            release_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start = torch.cuda.memory_allocated(self._device)
            return self._start
        if fully or not self._start or (_status("VmRSS") or 0) > self._start + self._kept:
            with contextlib.suppress(AttributeError):  # glibc alone keeps freed pages, and alone has this
                ctypes.CDLL(None).malloc_trim(0)
            self._start = _status("VmRSS") or 0
        try:
            Path("/proc/self/clear_refs").write_text("5")
            self._can_reset = True
        except OSError:
            self._can_reset = False
        return self._start

    def peak(self) -> int | None:
        """The most that was held since `settle`, beyond what was held then. None where the system cannot tell."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) - self._start
        highest = _status("VmHWM") if self._can_reset else None
        return highest and max(0, highest - self._start)


def _status(name: str) -> int | None:
    found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else None
