"""A bounds check on every load, store and atomic, made before the interpreter touches the raw address.

A pointer remembers the argument that it came from, and must stay within that tensor's storage. One that was made
from an integer has no such origin, and must lie in the storage of some tensor that is alive.
"""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.errors import OutOfBounds
from moecheck.interpreter.location import source_line
from moecheck.interpreter.patching import wrap

_ORIGIN = "moecheck.origin"
# The position of the pointer among each operation's arguments.
_MOVES = {"addptr": 0, "splat": 1, "broadcast": 0, "expand_dims": 0, "reshape": 0, "trans": 0, "bitcast": 0}


@dataclass(frozen=True)
class _Storage:
    start: int
    end: int
    name: str = ""

    @classmethod
    def of(cls, tensor: Any) -> "_Storage":
        tensor = stock._unwrap_tensor(tensor)
        storage = tensor.untyped_storage()
        name = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        return cls(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), name)


_alive: list[_Storage] = []  # a cache for pointers of no origin, emptied at each launch
# From the last search of the heap, which in an engine takes a second.
_known: list[weakref.ref[torch.UntypedStorage]] = []


def install() -> None:
    wrap(stock, "_implicit_cvt", _mark_argument)
    for name, position in _MOVES.items():
        wrap(InterpreterBuilder, f"create_{name}", _keeping_origin(position))
    for name in ("TensorDescHandle", "BlockPointerHandle"):
        if hasattr(stock, name):
            wrap(getattr(stock, name), "materialize_pointers", _with_origin_of_base)
    wrap(InterpreterBuilder, "create_masked_load", _checked("load", pointer=0, mask=1))
    wrap(InterpreterBuilder, "create_masked_store", _checked("store", pointer=0, mask=2))
    wrap(InterpreterBuilder, "create_atomic_rmw", _checked("atomic", pointer=1, mask=3))
    wrap(InterpreterBuilder, "create_atomic_cas", _checked("atomic", pointer=0, mask=None))


def _mark_argument(original: Callable[..., Any], argument: Any) -> Any:
    converted = original(argument)
    if hasattr(argument, "data_ptr"):
        _alive.clear()
        converted.handle.set_attr(_ORIGIN, _Storage.of(argument))
    return converted


def _keeping_origin(position: int) -> Callable[..., TensorHandle]:
    def move(original: Callable[..., TensorHandle], builder: Any, *args: Any) -> TensorHandle:
        result = original(builder, *args)
        if origin := args[position].attr.get(_ORIGIN):
            result.set_attr(_ORIGIN, origin)
        return result

    return move


def _with_origin_of_base(original: Callable[..., Any], descriptor: Any, *args: Any) -> Any:
    pointers, mask = original(descriptor, *args)
    pointers.set_attr(_ORIGIN, descriptor.base.attr.get(_ORIGIN))
    return pointers, mask


def _checked(access: str, pointer: int, mask: int | None) -> Callable[..., Any]:
    def check(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        handle = args[pointer]
        addresses = handle.data
        if mask is not None:
            lanes = args[mask].data if isinstance(args[mask], TensorHandle) else args[mask]
            if not lanes.all():
                addresses = addresses[np.broadcast_to(lanes.astype(np.bool_, copy=False), addresses.shape)]
        if addresses.size:
            width = max(1, handle.get_element_ty().primitive_bitwidth // 8)
            if fault := _fault(addresses, width, handle.attr.get(_ORIGIN)):
                raise OutOfBounds(f"{source_line()}: a {access} {fault}, in program {builder.grid_idx}")
        return original(builder, *args, **kwargs)

    return check


def _fault(addresses: np.ndarray, width: int, origin: _Storage | None) -> str | None:
    if origin is None:
        return None if _in_live_tensors(addresses, width) else "touches memory that belongs to no tensor"
    low, high = int(addresses.min()), int(addresses.max()) + width
    if low < origin.start:
        return f"reaches {(origin.start - low) // width} elements before the start of a tensor of {origin.name}"
    if high > origin.end:
        return f"reaches {(high - origin.end) // width} elements past the end of a tensor of {origin.name}"
    return None


def _in_live_tensors(addresses: np.ndarray, width: int) -> bool:
    if _within_any(addresses, width):
        return True
    _alive[:] = _known_storages()
    if _within_any(addresses, width):
        return True
    _known[:] = (weakref.ref(each.untyped_storage()) for each in _live_tensors())
    _alive[:] = _known_storages()
    return _within_any(addresses, width)


def _within_any(addresses: np.ndarray, width: int) -> bool:
    while addresses.size:
        low = int(addresses.min())
        end = max((storage.end for storage in _alive if storage.start <= low), default=0)
        if low + width > end:
            return False
        addresses = addresses[addresses > end - width]
    return True


def _known_storages() -> list[_Storage]:
    storages = (storage for each in _known if (storage := each()) is not None)
    return [_Storage(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]


def _live_tensors() -> list[torch.Tensor]:
    gc.unfreeze()  # engines freeze the heap once they are up, which would hide their tensors
    kinds = {torch.Tensor, torch.nn.Parameter}
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    return [each for each in tensors if each.is_cpu and each.layout == torch.strided]
