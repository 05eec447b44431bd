"""A counter-based generator: each value is a hash of a name and an index.

Torch's generators differ between devices and promise nothing between releases. Integer arithmetic that never
overflows, followed by one correctly rounded multiplication, gives the same bits everywhere.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.chunks import GENERATOR_ELEMENTS

Axis = int | Sequence[int]  # a size, or the indices wanted along that axis

_WORD = 2**32 - 1


@dataclass(frozen=True)
class Stream:
    """The values of one named tensor of one seed. The value at an index depends on no size."""

    seed: int
    name: str
    device: torch.device

    def words(self, *axes: Axis) -> Tensor:
        """Uniform int64 values in [0, 2³²)."""
        return self.fill(axes, torch.int64, lambda words: words)

    def bell(self, *axes: Axis, std: float, dtype: torch.dtype) -> Tensor:
        """Values of mean 0 with a triangular density: the difference of a word's two halves."""
        step = std * math.sqrt(6) / 2**16
        step = torch.tensor(step, dtype=torch.float32).item()
        return self.fill(axes, dtype, lambda words: ((words >> 16) - (words & 0xFFFF)).float() * step)

    def fill(self, axes: Sequence[Axis], dtype: torch.dtype, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """`convert` of the word at each index of the grid that `axes` span."""
        keys = [self._axis_keys(position, axis) for position, axis in enumerate(axes)]
        rows = torch.zeros(1, dtype=torch.int64, device=self.device)
        for key in keys[:-1]:
            rows = _mix(rows[:, None] ^ key).flatten()
        out = torch.empty(len(rows), len(keys[-1]), dtype=dtype, device=self.device)
        step = max(1, GENERATOR_ELEMENTS.get(self.device.type, 2**20) // max(1, out.shape[1]))
        for start in range(0, len(rows), step):
            out[start : start + step] = convert(_mix(rows[start : start + step, None] ^ keys[-1]))
        return out.view([len(key) for key in keys])

    def _axis_keys(self, position: int, axis: Axis) -> Tensor:
        digest = hashlib.sha256(f"{self.seed}/{self.name}/{position}".encode()).digest()
        if isinstance(axis, int):
            indices = torch.arange(axis, device=self.device)
        else:
            indices = torch.tensor(axis, dtype=torch.int64, device=self.device)
        first, second = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")
        return _mix(_mix(indices ^ first) ^ second)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words that spreads every bit, in place. Multipliers below 2³¹ keep within int64."""
    x ^= x >> 16
    x.mul_(0x21F0AAAD).bitwise_and_(_WORD)
    x ^= x >> 15
    x.mul_(0x735A2D97).bitwise_and_(_WORD)
    x ^= x >> 15
    return x
