"""Walking the tensors that a problem holds, in its fields and in the dataclasses and tuples among them."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization

_Holder = TypeVar("_Holder")


def named_tensors(holder: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each under a name such as `up.lora_a`."""
    if isinstance(holder, Tensor):
        yield name, holder
    for key, value in _parts(holder).items():
        yield from named_tensors(value, f"{name}.{key}" if name else str(key))


def map_tensors(holder: _Holder, change: Callable[[Tensor], Tensor]) -> _Holder:
    """`holder` with `change` applied to every tensor."""
    if isinstance(holder, Tensor):
        return change(holder)  # type: ignore[return-value]
    if not (parts := {key: map_tensors(value, change) for key, value in _parts(holder).items()}):
        return holder
    if isinstance(holder, tuple | list):
        return getattr(holder, "_make", type(holder))(parts.values())
    return replace(holder, **parts)  # type: ignore[type-var]


def require_shape(name: str, tensor: Tensor, shape: tuple[int | str, ...]) -> None:
    """A letter stands for any size."""
    if tensor.ndim != len(shape) or any(
        isinstance(want, int) and want != got for want, got in zip(shape, tensor.shape, strict=True)
    ):
        raise InputError(f"{name} must be [{', '.join(map(str, shape))}]; got {list(tensor.shape)}")


def _parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, tuple | list):
        return dict(enumerate(holder))
    if is_dataclass(holder) and not isinstance(holder, type | Activation | InputQuantization):
        return {field.name: getattr(holder, field.name) for field in fields(holder) if field.init}
    return {}
