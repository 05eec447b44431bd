"""What differs from one GPU to the next."""

import functools
from dataclasses import dataclass

import torch

_AMD_WITH_FP8 = ("gfx942", "gfx950", "gfx12")


@dataclass(frozen=True)
class Card:
    arch: str  # such as sm_90 or gfx942
    shared_bytes: int  # the most that one thread block may have

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def has_fp8(self) -> bool:
        """Whether Triton compiles E4M3 for it."""
        return int(self.arch.removeprefix("sm_")) >= 89 if self.is_nvidia else self.arch.startswith(_AMD_WITH_FP8)


def of(device: torch.device) -> Card | None:
    """None for a CPU, where the kernels are interpreted."""
    if device.type != "cuda":
        return None
    return _numbered(torch.cuda.current_device() if device.index is None else device.index)


def current() -> Card | None:
    return of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@functools.cache
def _numbered(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Card(properties.gcnArchName.partition(":")[0], getattr(properties, "shared_memory_per_block", 2**16))
    return Card(f"sm_{properties.major}{properties.minor}", getattr(properties, "shared_memory_per_block_optin", 0))
