"""The layouts that other libraries ask for: gate and up in one tensor, and sizes padded with zeros."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.case import MXFP4_BLOCK
from moecheck.core.problem import Problem, Projection


def joined(gate: Tensor | None, up: Tensor, dim: int, interleaved: bool) -> Tensor:
    """Gate's rows and then up's, or in turn with gate even."""
    if gate is None:
        return up
    return torch.stack([gate, up], dim + interleaved).flatten(dim, dim + 1)


def split_gate_up(tensor: Tensor, interleaved: bool, dim: int = 1) -> tuple[Tensor, ...]:
    """The two views that `joined` makes one tensor of."""
    return tensor.unflatten(dim, (-1, 2)).unbind(dim + 1) if interleaved else tensor.chunk(2, dim)


def joined_projection(p: Problem, interleaved: bool) -> Projection:
    """The base weights of gate and up as one projection. FP8 scales must have a row for each output or block."""

    def join(name: str) -> Any:
        up = getattr(p.up, name)
        return None if up is None else joined(getattr(p.gate, name, None), up, 1, interleaved)

    return Projection(join("weight"), join("scales"), join("bias"))


def grown(tensor: Tensor, *sizes: int) -> Tensor:
    """`tensor` with zeros after it in its last dimensions, up to those sizes."""
    shape = (*tensor.shape[: tensor.ndim - len(sizes)], *sizes)
    if shape == tensor.shape:
        return tensor
    larger = tensor.new_zeros(shape)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


def padded(p: Problem, hidden_multiple: int, intermediate_multiple: int) -> Problem:
    """The same layer with H and I raised to those multiples. Its answer is that of `p` and then zeros."""
    group = p.tp_group
    H = p.hidden + -p.hidden % math.lcm(hidden_multiple, group.size if group else 1)
    I = p.intermediate + -p.intermediate % intermediate_multiple

    def pad(name: str, q: Projection) -> Projection:
        out, n = (H, I) if name == "down" else (I, H)
        scales, a, b = q.scales, q.lora_a, q.lora_b
        if q.format == "mxfp4" and scales is not None:
            scales = grown(scales, out, n // MXFP4_BLOCK)
        elif scales is not None and scales.shape[1] == q.shape[1] > 1:
            scales = grown(scales, out, 1)
        if a is not None and b is not None:
            a = grown(a, n)
            if not (group and name == "down"):
                b = grown(b, out, q.rank)
            elif p.hidden < H:  # the ranks' shares of the outputs move
                b = grown(group.all_gather(b, 2), out, q.rank).chunk(group.size, 2)[group.rank].contiguous()
        weight = grown(q.weight, out, n // 2 if q.format == "mxfp4" else n)
        return Projection(weight, scales, None if q.bias is None else grown(q.bias, out), a, b, q.adapter_shards)

    return replace(p, x=grown(p.x, H), **{name: pad(name, q) for name, q in p.projections.items()})  # type: ignore[arg-type]
