"""What every launcher needs of its device."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from moecheck import interpreter

_NO_CHANGE = contextlib.nullcontext()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make launches go to `device`: Triton uses the current GPU, and on a CPU the corrected interpreter."""
    if device.type == "cuda":
        return _NO_CHANGE if device.index == torch.cuda.current_device() else torch.cuda.device(device)
    interpreter.enable()
    return _NO_CHANGE


def allocate(beside: torch.Tensor, sizes: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """Buffers of those many bytes, end to end in one tensor, and their addresses. An allocation is slow."""
    memory = beside.new_empty(cdiv(sum(sizes), beside.itemsize))
    return memory, [*itertools.accumulate(sizes[:-1], initial=memory.data_ptr())]


def cdiv(size: int, tile: int) -> int:
    """`triton.cdiv`, which on the host takes several microseconds."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    """Likewise."""
    return 1 << (size - 1).bit_length()
