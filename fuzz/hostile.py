"""Memory that shows a kernel's mistakes: poison where nothing was written, and on both sides of every input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moecheck.core.problem import Problem

_BAND = 2**14  # bytes; a multiple of any alignment that a kernel asks for
_PIECE = 2**24  # bytes compared at a time, since a GPU keeps a flag for each
_FRESH = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


def _poison_byte(dtype: torch.dtype) -> int:
    """0xFF is NaN in every float format and as an MXFP4 scale. As an index it would be −1, a valid sentinel."""
    return 1 if dtype == torch.bool else 0xFF if dtype.is_floating_point or dtype == torch.uint8 else 0x3F


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class PoisonedAllocations(TorchFunctionMode):
    """Inside, what `torch.empty` and its relatives return is full of poison, not of an earlier right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _FRESH and "out" not in (kwargs or {}) and result.numel() and not result.is_meta:
            _bytes_of(result.detach()).fill_(_poison_byte(result.dtype))
        return result


class Guarded:
    """A copy of a problem for a target to have, with a band of poison before and after each tensor."""

    def __init__(self, original: Problem) -> None:
        self._copies: list[tuple[Tensor, Tensor, Tensor]] = []
        self._names = {id(tensor): name for name, tensor in original.named_tensors().items()}
        self.problem = original.map(self._guard)

    def _guard(self, tensor: Tensor) -> Tensor:
        content = _bytes_of(tensor)
        buffer = content.new_full((len(content) + 2 * _BAND,), _poison_byte(tensor.dtype))
        buffer[_BAND:-_BAND] = content
        # The copy's storage is the middle alone, so the interpreter's bounds check sees the bands as outside.
        inner = buffer.untyped_storage()[_BAND : _BAND + len(content)]
        copy = tensor.new_empty(0).set_(inner, tensor.storage_offset(), tensor.shape, tensor.stride())
        self._copies.append((tensor, copy, buffer))
        return copy

    def damage(self) -> tuple[str, str] | None:
        """The cause and a sentence, if the target wrote where it must not."""
        for original, copy, buffer in self._copies:
            name = self._names[id(original)]
            if (torch.cat([buffer[:_BAND], buffer[-_BAND:]]) != _poison_byte(original.dtype)).any():
                return "out of bounds", f"The target wrote just outside its input {name}."
            pieces = (each.split(_PIECE) for each in (buffer[_BAND:-_BAND], _bytes_of(original)))
            if copy.shape != original.shape or not all(map(torch.equal, *pieces)):
                return "input changed", f"The target changed its input {name}."
        return None
