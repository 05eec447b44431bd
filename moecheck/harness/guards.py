"""Memory that shows a kernel's mistakes: poison where nothing was written, and on both sides of every input."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moecheck.core.tensors import map_tensors, named_tensors

_Problem = TypeVar("_Problem")

_BAND = 2**14  # bytes; a multiple of any alignment that a kernel asks for
_PIECE = 2**24  # bytes compared at a time, since a GPU keeps a flag for each
_SMALL = 2**18  # bytes; a second copy of all such buffers is within the memory estimate's fixed part
_FRESH = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


def _poison_byte(dtype: torch.dtype) -> int:
    """0xFF is NaN in every float format and as an MXFP4 scale. As an index it would be −1, a valid sentinel."""
    return 1 if dtype == torch.bool else 0xFF if dtype.is_floating_point or dtype == torch.uint8 else 0x3F


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _comparable(data: Tensor) -> Any:
    """On the host torch compares one byte at a time, and numpy many."""
    return data.numpy() if data.is_cpu else data


@functools.cache
def _band(dtype: torch.dtype, device: torch.device) -> Any:
    return _comparable(torch.full((_BAND,), _poison_byte(dtype), dtype=torch.uint8, device=device))


def _same_bytes(a: Any, b: Any) -> bool:
    same = torch.equal if isinstance(a, Tensor) else np.array_equal
    return len(a) == len(b) and all(same(a[at : at + _PIECE], b[at : at + _PIECE]) for at in range(0, len(a), _PIECE))


class PoisonedAllocations(TorchFunctionMode):
    """Inside, what `torch.empty` and its relatives return is full of poison, not of an earlier right answer.

    Since it sees every call into torch, it also notes which functions of the reference make any.
    """

    def __init__(self, reference_calls: set[str] | None = None) -> None:
        super().__init__()
        self._reference_calls = set() if reference_calls is None else reference_calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():  # torch.compile traces this function, and plans its buffers by itself
            return func(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        if caller.f_globals.get("__package__") == "moecheck.reference":
            self._reference_calls.add(caller.f_code.co_name)
        result = func(*args, **(kwargs or {}))
        if func in _FRESH and "out" not in (kwargs or {}) and result.numel() and not result.is_meta:
            _bytes_of(result.detach()).fill_(_poison_byte(result.dtype))
        return result


def banded(tensor: Tensor, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """A copy of `tensor` with a band of poison on each side of its storage, and the bytes of all three.

    On a GPU it is complete in the order of the current stream.
    """
    content = _bytes_of(tensor)
    buffer = content.new_full((len(content) + 2 * _BAND,), _poison_byte(tensor.dtype))
    buffer[_BAND:-_BAND] = content
    buffer = buffer.to(device or tensor.device, non_blocking=tensor.is_cpu)
    # The copy's storage is the middle alone, so the interpreter's bounds check sees the bands as outside.
    inner = buffer.untyped_storage()[_BAND : _BAND + len(content)]
    empty = buffer.new_empty(0, dtype=tensor.dtype)
    # An empty tensor that came from numpy has strides of zero, which no engine would give and some kernels refuse.
    strides = (tensor if tensor.numel() else torch.empty(tensor.shape, device="meta")).stride()
    return empty.set_(inner, tensor.storage_offset(), tensor.shape, strides), buffer


class Guarded(Generic[_Problem]):
    """A banded copy of a problem for a target to have, on the target's device. The original stays with the oracle."""

    def __init__(self, original: _Problem, device: torch.device) -> None:
        self.device = self.home = device
        self._copies: list[tuple[Tensor, Tensor, Tensor]] = []
        self._names = {id(tensor): name for name, tensor in named_tensors(original)}
        self.problem = map_tensors(original, self._guard)
        self._wait()

    def _guard(self, tensor: Tensor) -> Tensor:
        self.home = tensor.device
        self._copies.append((tensor, *banded(tensor, self.device)))
        return self._copies[-1][1]

    def add(self, name: str, tensor: Tensor) -> Tensor:
        """A banded copy of one more input."""
        self._names[id(tensor)] = name
        copy = self._guard(tensor)
        self._wait()
        return copy

    @torch.no_grad()
    def scale(self, copy: Tensor, factor: float) -> None:
        """Multiply one of the target's tensors in place, which then does not count as damage."""
        at = next(at for at, (_, each, _) in enumerate(self._copies) if each is copy)
        original, _, buffer = self._copies[at]
        scaled = banded(original)[0].mul_(factor)
        self._names[id(scaled)], self._copies[at] = self._names[id(original)], (scaled, copy.copy_(scaled), buffer)
        self._wait()

    def _wait(self) -> None:
        if self.device.type == "cuda":  # the target may read them on any stream
            torch.cuda.synchronize(self.device)

    def damage(self) -> tuple[str, str] | None:
        """The cause and a sentence, if the target wrote where it must not."""
        fetched = self._fetch_small()
        for at, (original, copy, buffer) in enumerate(self._copies):
            name, found = self._names[id(original)], _comparable(fetched.get(at, buffer).to(original.device))
            poison = _band(original.dtype, original.device)
            if not (_same_bytes(found[:_BAND], poison) and _same_bytes(found[-_BAND:], poison)):
                return "out of bounds", f"The target wrote just outside its input {name}."
            if copy.shape != original.shape or not _same_bytes(found[_BAND:-_BAND], _comparable(_bytes_of(original))):
                return "input changed", f"The target changed its input {name}."
        return None

    def _fetch_small(self) -> dict[int, Tensor]:
        """Small buffers go back to the host together, since each transfer waits for this process's turn on the card."""
        small = {
            at: buffer
            for at, (original, _, buffer) in enumerate(self._copies)
            if original.is_cpu and buffer.is_cuda and len(buffer) <= _SMALL
        }
        if not small:
            return {}
        return dict(zip(small, torch.cat([*small.values()]).cpu().split([*map(len, small.values())]), strict=True))
