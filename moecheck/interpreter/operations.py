"""Operations that the stock interpreter lacks: each is supplied here, or refused by name."""

import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.location import cannot_interpret
from moecheck.interpreter.patching import wrap
from moecheck.interpreter.rewriting import rewritten


def install() -> None:
    InterpreterBuilder.create_inline_asm = _refusing("inline PTX (tl.inline_asm_elementwise)")
    InterpreterBuilder.new_block = _refusing("tl.map_elementwise")
    InterpreterBuilder.create_descriptor_reduce = _descriptor_reduce
    InterpreterBuilder.__getattr__ = _unknown_operation
    wrap(stock.ReduceOps, "generic_reduce", _reduce)
    wrap(stock.ScanOps, "generic_scan", _with_rewritten_function)


def _refusing(feature: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise cannot_interpret(feature)

    return refuse


def _unknown_operation(_: Any, name: str) -> Callable[..., NoReturn]:
    if not name.startswith("create_"):
        raise AttributeError(f"the interpreter's builder has no attribute {name!r}")
    return _refusing(f"the operation {name.removeprefix('create_')}")


def _descriptor_reduce(builder: Any, kind: Any, descriptor: Any, value: TensorHandle, offsets: list[Any]) -> None:
    if kind != ir.DESCRIPTOR_REDUCE_KIND.ADD:
        raise cannot_interpret(f"a tensor descriptor's atomic_{kind.name.lower()}")
    pointers, inside = descriptor.materialize_pointers(offsets)
    mask = inside if isinstance(inside, TensorHandle) else TensorHandle(inside, tl.int1)
    op = ir.ATOMIC_OP.FADD if value.dtype.scalar.is_floating() else ir.ATOMIC_OP.ADD
    builder.create_atomic_rmw(op, pointers, value, mask, ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU)


def _reduce(original: Callable[..., Any], ops: Any, tensors: tuple[tl.tensor, ...]) -> Any:
    """`tl.sort`, `tl.topk` and `tl.flip` are made of `xor_sum`, which the stock code takes an element at a time."""
    if ops.combine_fn is tl.standard._xor_combine:
        reduced = np.bitwise_xor.reduce(tensors[0].handle.data, axis=ops.axis, keepdims=ops.keep_dims)
        return [ops.to_tensor(reduced, tensors[0].dtype)]
    return _with_rewritten_function(original, ops, tensors)


def _with_rewritten_function(original: Callable[..., Any], ops: Any, tensors: tuple[tl.tensor, ...]) -> Any:
    ops.combine_fn = types.SimpleNamespace(fn=rewritten(ops.combine_fn))
    return original(ops, tensors)
