"""Working out each block type once. Triton does it anew for every result, which is a third of a kernel's time here."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

_init_block_type, _init_tensor = tl.block_type.__init__, tl.tensor.__init__
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[tuple[Any, ...], dict[str, Any]] = {}


def patch(set_attr: Callable[[Any, str, Any], None]) -> None:
    set_attr(tl.block_type, "__init__", _block_type)
    set_attr(tl.tensor, "__init__", _tensor)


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
