"""A counter-based generator: each value is a hash of a name and an index.

Torch's generators differ between devices and promise nothing between releases. Integer arithmetic that never
overflows, followed by one correctly rounded multiplication, gives the same bits everywhere.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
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
        step = float(np.float32(std * math.sqrt(6) / 2**16))

        def convert(words: Any) -> Tensor:
            difference = (words >> 16) - (words & 0xFFFF)
            if isinstance(difference, Tensor):
                return difference.float() * step
            return torch.from_numpy(difference.view(np.int32).astype(np.float32) * np.float32(step))

        return self._fill(axes, dtype, convert)

    def fill(self, axes: Sequence[Axis], dtype: torch.dtype, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """`convert` of the word at each index of the grid that `axes` span."""
        return self._fill(axes, dtype, lambda words: convert(words if isinstance(words, Tensor) else _widened(words)))

    def _fill(self, axes: Sequence[Axis], dtype: torch.dtype, convert: Callable[[Any], Tensor]) -> Tensor:
        keys = [self._axis_keys(position, axis) for position, axis in enumerate(axes)]
        # The host mixes in 32 bits, with numpy's cheaper steps. A device has the same in int64.
        on_host = self.device.type == "cpu"
        *leading, last = (key if on_host else _widened(key).to(self.device) for key in keys)
        rows: Any = np.zeros(1, np.uint32) if on_host else torch.zeros(1, dtype=torch.int64, device=self.device)
        for key in leading:
            rows = _mix(rows[:, None] ^ key).flatten()
        out = torch.empty(len(rows), len(last), dtype=dtype, device=self.device)
        step = max(1, GENERATOR_ELEMENTS.get(self.device.type, 2**20) // max(1, out.shape[1]))
        for start in range(0, len(rows), step):
            out[start : start + step] = convert(_mix(rows[start : start + step, None] ^ last))
        return out.view([len(key) for key in keys])

    def _axis_keys(self, position: int, axis: Axis) -> np.ndarray:
        digest = hashlib.sha256(f"{self.seed}/{self.name}/{position}".encode()).digest()
        indices = np.arange(axis, dtype=np.uint32) if isinstance(axis, int) else np.array(axis, dtype=np.uint32)
        first, second = np.frombuffer(digest, "<u4", 2)
        return _mix(_mix(indices ^ first) ^ second)


def _widened(words: np.ndarray) -> Tensor:
    return torch.from_numpy(words.astype(np.int64))


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words that spreads every bit, in place. Multipliers below 2³¹ keep within int64."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x ^= x >> shift
        x *= multiplier
        if isinstance(x, Tensor):
            x &= _WORD
    x ^= x >> 15
    return x
