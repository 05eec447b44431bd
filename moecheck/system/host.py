"""Sizes in bytes, and how many the host has free."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from moecheck.core.errors import InputError

# The rest is for the allocator's slack, each process's CUDA context, and whatever else runs on the machine.
SHARE_OF_FREE = 0.7
# New objects between collections, in our own processes. At Python's 700, a fifth of importing torch goes to collecting.
GC_THRESHOLD = 50_000
_AMPLE_BYTES_A_CORE = 2**32
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# Where each version of cgroups is mounted, and its files for the limit and the usage.
_CGROUPS = (("", "memory.max", "memory.current"), ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"))


def format_bytes(size: float) -> str:
    unit = next((unit for unit in "TGMK" if size >= _UNITS[unit]), "")
    return f"{size / _UNITS[unit]:.1f} {unit}iB" if unit else f"{size:.0f} B"


def parse_bytes(text: str) -> int:
    """`2GiB`, `512M` or `1.5 GB`; every unit is a power of 1,024."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise InputError(f"{text!r} is not a size such as 2GiB")
    return int(float(found[1]) * _UNITS[found[2]])


def free_host_bytes(root: Path = Path("/")) -> int:
    """What is free now, within the limits of this process's cgroup and of each one above it."""
    free = psutil.virtual_memory().available
    try:
        own = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return free
    for controller, limit_file, used_file in _CGROUPS:
        path = Path(next((path for _, names, path in own if controller in names.split(",")), "/").lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (path, *path.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, used_file))
                free = min(free, limit - used + _reclaimable(folder))
    return free


def _reclaimable(cgroup: Path) -> int:
    """A cgroup's usage counts file caches, which the kernel drops when memory is wanted."""
    lines = (line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return sum(int(value) for name, value in lines if name in ("inactive_file", "active_file"))


def allocator_settings(frugal: bool = True) -> dict[str, str]:
    """For a new process. If `frugal`, or if the host has little to spare, what it holds stays close to what it uses.

    By default malloc carves blocks of up to 32 MiB from a heap, where holes can double a case's peak. Mapping large
    blocks by themselves avoids that. But each then comes as fresh pages, which costs small cases a fifth of their time.
    """
    if not frugal and free_host_bytes() > _AMPLE_BYTES_A_CORE * (os.cpu_count() or 1):
        return {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "THP_MEM_ALLOC_ENABLE": "1"}
    with contextlib.suppress(OSError):
        if "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return {
                "MALLOC_MMAP_THRESHOLD_": str(2**21),
                "MALLOC_TRIM_THRESHOLD_": str(2**24),
                "THP_MEM_ALLOC_ENABLE": "1",
            }
    return {}
