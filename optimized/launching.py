"""What every launcher needs of its device."""

import contextlib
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


def cdiv(size: int, tile: int) -> int:
    """`triton.cdiv`, which on the host takes several microseconds."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    """Likewise."""
    return 1 << (size - 1).bit_length()
