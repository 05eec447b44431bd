"""Working out each block type and each broadcast once. Triton does it anew for every result, which is over a third
of a kernel's time here."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_builder as builder
from triton.runtime.interpreter import interpreter_semantic as semantic

_init_block_type, _init_tensor = tl.block_type.__init__, tl.tensor.__init__
_broadcast_anew = semantic.broadcast_impl_value
_broadcasts: dict[tuple[Any, ...], tuple[Any, ...]] = {}
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[tuple[Any, ...], dict[str, Any]] = {}


def patch(set_attr: Callable[[Any, str, Any], None]) -> None:
    set_attr(tl.block_type, "__init__", _block_type)
    set_attr(tl.tensor, "__init__", _tensor)
    set_attr(semantic, "broadcast_impl_value", _broadcast)


def _sizes(shape: Any) -> list[Any]:
    return [size.value if type(size) is tl.constexpr else size for size in getattr(shape, "values", shape)]


def _block_type(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    sizes = _sizes(shape)
    if not isinstance(element_ty, tl.dtype) or any(type(size) is not int for size in sizes):
        _init_block_type(self, element_ty, shape)  # which says what is wrong
    elif known := _block_types.get(key := (element_ty.name, *sizes)):
        vars(self).update(known, element_ty=element_ty)
    else:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))


def _tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
    shape = tuple(_sizes(type.shape)) if type.is_block() else ()
    if known := _tensors.get(shape):
        vars(self).update(known, handle=handle, type=type, dtype=type.scalar)
    else:
        _init_tensor(self, handle, type)
        _tensors[shape] = vars(self) | {"handle": None}


def _broadcast(lhs: tl.tensor, rhs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tensors of one shape share one object for it, which `_tensor` gave them."""
    if lhs.shape is rhs.shape:
        return lhs, rhs
    key = id(lhs.shape), id(rhs.shape), lhs.dtype.name, rhs.dtype.name
    if known := _broadcasts.get(key):
        return _grown(lhs, *known[0]), _grown(rhs, *known[1])
    given, results = (lhs, rhs), _broadcast_anew(lhs, rhs)
    if not (len(lhs.shape) and len(rhs.shape)) or len(lhs.shape) == len(rhs.shape):  # else axes are added too
        ways = [(None if old is new else new.type, _sizes(new.shape)) for old, new in zip(given, results, strict=True)]
        _broadcasts[key] = *ways, lhs.shape, rhs.shape  # those are kept, so that their ids stay theirs
    return results


def _grown(value: tl.tensor, type: tl.block_type | None, sizes: list[int]) -> tl.tensor:
    if type is None:
        return value
    if value.type.is_block():
        return tl.tensor(builder.create_broadcast(value.handle, sizes), type)
    return tl.tensor(builder.create_splat(type, value.handle), type)
