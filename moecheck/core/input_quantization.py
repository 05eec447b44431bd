"""How the inputs of a base matmul are quantized. Adapters get them as they were."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.errors import InputError


@dataclass(frozen=True)
class InputQuantization:
    """Each `group` of a row's inputs is scaled so that its largest is the largest of `dtype`, and rounded to that."""

    group: int | None = None  # None for the whole row
    dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        if self.dtype != torch.float8_e4m3fn:
            raise InputError(f"inputs can be quantized to torch.float8_e4m3fn only; got {self.dtype!r:.60}")
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise InputError(f"group must be None or a positive integer; got {self.group!r:.60}")

    def scales(self, v: Tensor) -> Tensor:
        """What each element of `v` [..., in] is divided by."""
        n, largest = v.shape[-1], torch.finfo(self.dtype).max
        if self.group is None or self.group >= n:
            return v.abs().amax(-1, keepdim=True) / largest
        groups = torch.nn.functional.pad(v.abs(), (0, -n % self.group)).unflatten(-1, (-1, self.group))
        return (groups.amax(-1) / largest).repeat_interleave(self.group, -1)[..., :n]

    def half_step(self, v: Tensor) -> Tensor:
        """The most that each element of `v` may change: u·|v|, or half the fixed step among subnormals."""
        info = torch.finfo(self.dtype)
        return torch.maximum(v.abs(), self.scales(v) * info.tiny) * (info.eps / 2)
