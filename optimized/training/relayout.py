"""Factors from a trainer's layout into the kernels', and their gradients back. PEFT's B has the experts innermost."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moecheck.optimized import cards
from moecheck.optimized.kernels.relayout import relayout_kernel
from moecheck.optimized.launching import cdiv, next_power_of_2, on_device

_WIDE = 32  # elements along a contiguous dimension
_GPU_TILE, _INTERPRETER_TILE = 2**12, 2**17


def contiguous_copy(view: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """`scale · view`, contiguous and differentiable. `view` is a parameter seen as [sides, E, N, R], with no gaps."""
    if scale == 1 and view.dtype == dtype and view.is_contiguous():
        return view
    return _Relayout.apply(view, float(scale), dtype)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, view: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        context.scale, context.strides, context.dtype = scale, view.stride(), view.dtype
        return _copy(view, view.new_empty(view.shape, dtype=dtype), scale)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """In the parameter's own layout, so that autograd keeps it without another copy."""
        out = gradient.new_empty_strided(gradient.shape, context.strides, dtype=context.dtype)
        return _copy(gradient, out, context.scale), None, None


def _copy(source: Tensor, out: Tensor, scale: float) -> Tensor:
    sides, sizes = source.shape[0], tuple(source.shape[1:])
    strides = source.stride(), out.stride()
    tile = _tile(sizes, strides, _GPU_TILE if cards.of(out.device) else _INTERPRETER_TILE)
    programs = cdiv(sizes[0], tile[0]) * cdiv(sizes[1], tile[1]) * cdiv(sizes[2], tile[2])
    with on_device(out.device):
        relayout_kernel[(programs, sides)](source, out, scale, sizes, *strides, *tile)
    return out


@functools.lru_cache(256)
def _tile(sizes: tuple[int, ...], strides: tuple[tuple[int, ...], ...], elements: int) -> list[int]:
    whole = list(map(next_power_of_2, sizes))
    innermost = {min(range(3), key=lambda dim: (sizes[dim] == 1, each[1 + dim])) for each in strides}
    tile = [min(whole[dim], _WIDE) if dim in innermost else 1 for dim in range(3)]
    for dim in (2, 1, 0):
        tile[dim] = min(whole[dim], tile[dim] * elements // (tile[0] * tile[1] * tile[2]))
    return tile
