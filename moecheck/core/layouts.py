"""The layouts that other libraries ask for: gate and up in one tensor, and sizes padded with zeros."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.formats.fp8 import FP8_BLOCK, Fp8, scale_shapes
from moecheck.core.problem import Problem, Projection

_BY_ROW = ("weight", "scales", "zeros", "bias")


def joined(gate: Tensor | None, up: Tensor, dim: int, interleaved: bool) -> Tensor:
    """Gate's rows and then up's, or in turn with gate even."""
    if gate is None:
        return up
    return torch.stack([gate, up], dim + interleaved).flatten(dim, dim + 1)


def split_gate_up(tensor: Tensor, interleaved: bool, dim: int = 1) -> tuple[Tensor, ...]:
    """The two views that `joined` makes one tensor of."""
    return tensor.unflatten(dim, (-1, 2)).unbind(dim + 1) if interleaved else tensor.chunk(2, dim)


def joined_projection(p: Problem, interleaved: bool) -> Projection:
    """The base weights of gate and up as one projection. Raises `Unsupported` if one set of scales cannot hold both.

    FP8 scales for the whole of gate and of up become scales for each row.
    """
    gate, up = p.gate, p.up.without_adapters()
    if gate is None:
        return up
    if gate.format != up.format or any(_shape(gate, name) != _shape(up, name) for name in _BY_ROW):
        raise Unsupported("gate and up are stored differently, so they cannot be joined")
    if gate.global_scales is not None and up.global_scales is not None:
        if not torch.equal(gate.global_scales, up.global_scales):
            raise Unsupported("gate and up have different global scales, and a joined projection has one")
    rows = up.shape[1]
    tensors = {name: (getattr(gate, name), getattr(up, name)) for name in _BY_ROW if getattr(up, name) is not None}
    if up.scales is not None and up.scales.shape[1] != rows:
        is_in_blocks = up.scales.shape[1] * FP8_BLOCK == rows and _spans_inputs_by_blocks(up) and not interleaved
        if not is_in_blocks and up.scales.shape[1:] != (1, 1):
            raise Unsupported("a block of FP8 scales would cover rows of both gate and up")
        if not is_in_blocks:
            tensors["scales"] = tuple(each.expand(-1, rows, 1) for each in tensors["scales"])
            name = up.weight_format and f"{up.format}-channel"
            return replace(up, weight_format=name, **_each_joined(tensors, interleaved))
    return replace(up, **_each_joined(tensors, interleaved))


def _each_joined(pairs: dict[str, Any], interleaved: bool) -> dict[str, Any]:
    return {name: joined(gate, up, 1, interleaved) for name, (gate, up) in pairs.items()}


def _shape(q: Projection, name: str) -> torch.Size | None:
    return getattr(getattr(q, name), "shape", None)


def _spans_inputs_by_blocks(q: Projection) -> bool:
    return q.scales is not None and q.scales.shape[2] == -(-q.shape[2] // FP8_BLOCK)


def unsigned(codes: Tensor) -> Tensor:
    """INT8 codes with 128 added, as the kernels for groups hold them. Those of INT4 have their 8 already."""
    return codes.view(torch.uint8) ^ 0x80 if codes.dtype == torch.int8 else codes


def packed_zeros(q: Projection) -> Tensor | None:
    """For the same kernels. Those of INT4 are packed in pairs of outputs."""
    if q.zeros is None:
        return None
    return unsigned(q.zeros) if q.format == "int8" else q.zeros[:, ::2] | q.zeros[:, 1::2] << 4


def grown(tensor: Tensor, *sizes: int) -> Tensor:
    """`tensor` with zeros after it in its last dimensions, up to those sizes."""
    shape = (*tensor.shape[: tensor.ndim - len(sizes)], *sizes)
    if shape == tensor.shape:
        return tensor
    larger = tensor.new_zeros(shape)
    larger[tuple(map(slice, tensor.shape))] = tensor
    return larger


def padded(p: Problem, hidden_multiple: int, intermediate_multiple: int) -> Problem:
    """The same layer with H and I raised to those multiples, and to whole groups of the weights' scales. `unpadded`
    goes from its answer to that of `p`.

    With fully sharded adapters each rank's share of the outputs is padded by itself, so that it keeps its columns.
    """
    shards = p.tp_group.size if p.tp_group else 1
    firsts = [q for part in (p, p.shared) if part for name, q in part.projections.items() if name != "down"]
    H = p.hidden + -p.hidden % math.lcm(hidden_multiple, shards, *map(_input_step, firsts))

    def pad(projections: dict[str, Projection]) -> dict[str, Any]:
        down = projections["down"]
        I = down.shape[2] + -down.shape[2] % math.lcm(intermediate_multiple, _input_step(down))
        gate_and_up = {name: _padded(q, I, H) for name, q in projections.items() if name != "down"}
        return gate_and_up | {"down": _padded(down, H, I, shards)}

    shared = p.shared and replace(p.shared, **pad(p.shared.projections))
    return replace(p, x=grown(p.x, H), shared=shared, **pad(p.projections))


def _group(q: Projection) -> int | None:
    """How many of a row's inputs share a scale, where a row must hold whole groups."""
    if q.scales is None or isinstance(q.storage, Fp8) or (q.storage.has_groups and q.scales.shape[2] == 1):
        return None
    return q.shape[2] // q.scales.shape[2]


def _input_step(q: Projection) -> int:
    return math.lcm(_group(q) or 1, q.storage.packing)


def _padded(q: Projection, out: int, inputs: int, parts: int = 1) -> Projection:
    """New rows, and new groups, have a scale of zero."""

    def outputs(tensor: Tensor, *rest: int) -> Tensor:
        return grown(tensor.unflatten(1, (parts, q.shape[1] // parts)), out // parts, *rest).flatten(1, 2)

    scales, zeros, group = q.scales, q.zeros, _group(q)
    if scales is not None and (not isinstance(q.storage, Fp8) or scales.shape[1:] == (q.shape[1], 1) != (1, 1)):
        groups = inputs // group if group else 1
        scales, zeros = outputs(scales, groups), None if zeros is None else outputs(zeros, groups)
    elif scales is not None and scales.shape[1:] != (1, 1):
        if parts > 1 and out != q.shape[1] and scales.shape[1] > 1:
            raise Unsupported("padding each rank's outputs would move rows out of their blocks of FP8 scales")
        scales = grown(scales, *scale_shapes(out, inputs)["fp8-block"])
    wide = replace(
        q,
        weight=outputs(q.weight, inputs // q.storage.packing),
        scales=scales,
        zeros=zeros,
        bias=None if q.bias is None else outputs(q.bias),
        lora_a=None if q.lora_a is None else grown(q.lora_a, inputs),
        lora_b=None if q.lora_b is None else grown(q.lora_b, out // parts, q.rank),
    )
    if q.storage.has_groups and inputs > q.shape[2]:  # where a row has one scale, a code of 0 need not stand for zero
        return replace(wide, weight=q.storage.without_inputs(wide, q.shape[2], inputs))
    return wide


def unpadded(output: Tensor, p: Problem) -> Tensor:
    shards = p.tp_group.size if p.tp_group else 1
    by_shard = output.unflatten(1, (shards, output.shape[1] // shards))
    return by_shard[:, :, : p.hidden // shards].flatten(1).contiguous()
