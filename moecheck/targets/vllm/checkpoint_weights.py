"""Base weights as a checkpoint holds them, which is where vLLM's loader, and its conversion for Humming, start."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.formats.nvfp4 import NVFP4_BLOCK
from moecheck.core.layouts import unsigned
from moecheck.core.problem import Problem, Projection
from moecheck.targets.vllm.weights import group_size, is_interleaved, two_projections


def as_checkpoint(p: Problem) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The quantization config, and the tensors under the names that a layer of vLLM gives them."""
    joinable = p if p.gate is None else replace(p, up=replace(p.up, global_scales=p.gate.global_scales))
    w13, w2 = two_projections(joinable)
    tensors: dict[str, Tensor] = {}
    for prefix, q, parts in (("w13", w13, (p.gate, p.up)), ("w2", w2, (p.down,))):
        of_projection = _tensors(q)
        if q.format == "nvfp4":  # compressed-tensors divides by them
            scales: list[Any] = [part.global_scales for part in parts if part is not None]
            if len(scales) == 2 and is_interleaved(p) and not torch.equal(*scales):
                raise Unsupported("gate and up cannot be interleaved, since their global scales differ")
            of_projection["weight_global_scale"] = torch.stack(scales, 1).reciprocal()
        tensors |= {f"{prefix}_{name}": each for name, each in of_projection.items() if each is not None}
    return _config(w13), tensors


def by_expert(p: Problem, container: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors as compressed-tensors saves them in that `format`, under names such as `3.up_proj.weight_scale`."""
    for name, q in p.projections.items():
        tensors = _tensors(q)
        if q.format == "mxfp4":
            tensors["weight_packed"] = tensors.pop("weight")
        elif container == "int-quantized":
            tensors = {"weight": q.weight, "weight_scale": q.scales}
        elif q.global_scales is not None:
            tensors["weight_global_scale"] = q.global_scales.reciprocal()[:, None]
        for part, tensor in tensors.items():
            yield from ((f"{e}.{name}_proj.{part}", each) for e, each in enumerate(() if tensor is None else tensor))


def _tensors(q: Projection) -> dict[str, Tensor | None]:
    common = {"weight_scale": q.scales, "bias": q.bias}
    if not q.storage.has_groups:
        return common | {"weight_packed" if q.format == "nvfp4" else "weight": q.weight}
    return common | {"weight_packed": _words(unsigned(q.weight)), "weight_zero_point": _packed_zeros(q)}


def _words(codes: Tensor) -> Tensor:
    return codes.flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def _packed_zeros(q: Projection) -> Tensor | None:
    """They are packed along the outputs."""
    if q.zeros is None:
        return None
    zeros = unsigned(q.zeros).mT
    return _words(zeros[..., ::2] | zeros[..., 1::2] << 4 if q.format == "int4" else zeros).mT.contiguous()


def _config(q: Projection) -> dict[str, Any]:
    if q.format == "mxfp4":
        return {"quant_method": "mxfp4"}
    if q.format == "mxfp8":
        return {"quant_method": "modelopt", "quant_algo": "mxfp8"}
    compressed = {"quant_method": "compressed-tensors", "num_bits": 8 // q.storage.packing, "strategy": "group"}
    if q.format == "nvfp4":
        return compressed | {"format": "nvfp4-pack-quantized", "type": "float", "group_size": NVFP4_BLOCK}
    if not q.storage.has_groups:
        raise Unsupported(f"{q.format} weights are not packed for Humming")
    integers = {"format": "pack-quantized", "type": "int", "symmetric": q.zeros is None}
    return compressed | integers | {"group_size": group_size(q)}
