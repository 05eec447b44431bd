"""One rank's part of a layer under expert or tensor parallelism."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Problem, Projection


def expert_map(experts: int, local: Sequence[int], device: torch.device | str) -> Tensor:
    """[E] int32 that sends `local[i]` to `i` and every other expert to −1."""
    mapping = torch.full((experts,), -1, dtype=torch.int32)
    mapping[list(local)] = torch.arange(len(local), dtype=torch.int32)
    return mapping.to(device)


def tensor_shard(p: Problem, rank: int, size: int) -> Problem:
    """That rank's slice of I. Rank 0 alone has the down bias, so the ranks' outputs add up to the layer's."""
    if size == 1:
        return p

    def cut(tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(size, dim)[rank].contiguous()

    def cut_if_any(tensor: Tensor | None, dim: int) -> Tensor | None:
        return None if tensor is None else cut(tensor, dim)

    def cut_scales(scales: Tensor | None, dim: int) -> Tensor | None:
        return scales if scales is None or scales.shape[dim] == 1 else cut(scales, dim)

    def outputs(q: Projection) -> Projection:
        scales, bias, lora_b = cut_scales(q.scales, 1), cut_if_any(q.bias, 1), cut_if_any(q.lora_b, 2)
        return Projection(cut(q.weight, 1), scales, bias, q.lora_a, lora_b)

    def inputs(q: Projection) -> Projection:
        scales, bias, lora_a = cut_scales(q.scales, 2), q.bias if rank == 0 else None, cut_if_any(q.lora_a, 3)
        return Projection(cut(q.weight, 2), scales, bias, lora_a, q.lora_b)

    return replace(p, gate=outputs(p.gate), up=outputs(p.up), down=inputs(p.down))
