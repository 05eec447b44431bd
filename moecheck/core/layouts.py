"""The layouts that other libraries ask for: gate and up in one tensor, and sizes padded with zeros."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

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

    return replace(p.up.without_adapters(), weight=join("weight"), scales=join("scales"), bias=join("bias"))


def grown(tensor: Tensor, *sizes: int) -> Tensor:
    """`tensor` with zeros after it in its last dimensions, up to those sizes."""
    shape = (*tensor.shape[: tensor.ndim - len(sizes)], *sizes)
    if shape == tensor.shape:
        return tensor
    larger = tensor.new_zeros(shape)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


def padded(p: Problem, hidden_multiple: int, intermediate_multiple: int) -> Problem:
    """The same layer with H and I raised to those multiples. `unpadded` goes from its answer to that of `p`.

    With fully sharded adapters each rank's share of the outputs is padded by itself, so that it keeps its columns.
    """
    shards = p.tp_group.size if p.tp_group else 1
    H = p.hidden + -p.hidden % math.lcm(hidden_multiple, shards)
    I = p.intermediate + -p.intermediate % intermediate_multiple

    def pad(name: str, q: Projection) -> Projection:
        out, n, parts = (H, I, shards) if name == "down" else (I, H, 1)

        def outputs(tensor: Tensor, *rest: int) -> Tensor:
            return grown(tensor.unflatten(1, (parts, q.shape[1] // parts)), out // parts, *rest).flatten(1, 2)

        scales = q.scales
        block = q.storage.size_step(1)  # the inputs that share a scale, if rows must hold whole blocks
        if scales is not None and (block > 1 or scales.shape[1] == q.shape[1] > 1):
            scales = outputs(scales, n // block if block > 1 else 1)
        return replace(
            q,
            weight=outputs(q.weight, n // q.storage.packing),
            scales=scales,
            bias=None if q.bias is None else outputs(q.bias),
            lora_a=None if q.lora_a is None else grown(q.lora_a, n),
            lora_b=None if q.lora_b is None else grown(q.lora_b, out // parts, q.rank),
        )

    changed: dict[str, Any] = {name: pad(name, q) for name, q in p.projections.items()}
    return replace(p, x=grown(p.x, H), **changed)


def unpadded(output: Tensor, p: Problem) -> Tensor:
    shards = p.tp_group.size if p.tp_group else 1
    by_shard = output.unflatten(1, (shards, output.shape[1] // shards))
    return by_shard[:, :, : p.hidden // shards].flatten(1).contiguous()
