"""One rank's part of a layer under expert or tensor parallelism."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.problem import Group, Problem, Projection


def expert_map(experts: int, local: Sequence[int], device: torch.device | str) -> Tensor:
    """[E] int32 that sends `local[i]` to `i` and every other expert to −1."""
    mapping = torch.full((experts,), -1, dtype=torch.int32)
    mapping[list(local)] = torch.arange(len(local), dtype=torch.int32)
    return mapping.to(device)


def expert_shard(p: Problem, local: Sequence[int]) -> Problem:
    """The part of a whole layer on the rank with those experts. The owner of expert 0 has the shared one too."""
    index = list(local)

    def owned(_: str, q: Projection) -> Projection:
        tensors = {name: tensor for name, tensor in vars(q).items() if isinstance(tensor, Tensor)}
        picked: dict[str, Any] = {
            name: (tensor[:, index] if name in ("lora_a", "lora_b") else tensor[index]).contiguous()
            for name, tensor in tensors.items()
        }
        return replace(q, **picked)

    mapping = expert_map(p.experts, local, p.x.device)
    return replace(p.with_projections(owned), expert_map=mapping, shared=p.shared if 0 in local else None)


def tensor_shard(p: Problem, rank: int, size: int) -> Problem:
    """That rank's slice of I. Rank 0 alone has the down bias, so the ranks' outputs add up to the layer's."""
    if size == 1:
        return p

    def cut(tensor: Tensor | None, dim: int) -> Tensor | None:
        return None if tensor is None else tensor.chunk(size, dim)[rank].contiguous()

    def outputs(q: Projection) -> Projection:
        return replace(q, **q.storage.shard(q, 1, rank, size), bias=cut(q.bias, 1), lora_b=cut(q.lora_b, 2))

    def inputs(q: Projection) -> Projection:
        bias = q.bias if rank == 0 else None
        return replace(q, **q.storage.shard(q, 2, rank, size), bias=bias, lora_a=cut(q.lora_a, 3))

    return p.with_all_projections(lambda name, q: inputs(q) if name == "down" else outputs(q))


def fully_sharded(p: Problem, group: Group) -> Problem:
    """A tensor shard that also holds only its share of the factors which `tensor_shard` replicates."""

    def share(name: str, q: Projection) -> Projection:
        if q.lora_a is None or q.lora_b is None:
            return q
        cut = (q.lora_b if name == "down" else q.lora_a).chunk(group.size, 2)[group.rank].contiguous()
        a, b = (q.lora_a, cut) if name == "down" else (cut, q.lora_b)
        return replace(q, lora_a=a, lora_b=b, adapter_shards=group.size)

    return replace(tensor_shard(p, group.rank, group.size).with_projections(share), tp_group=group)


def fully_sharded_part(p: Problem, rank: int, size: int) -> Problem:
    """An unsharded problem with the answer that such a rank owes.

    That is its slice of the down product, and in its own columns the down adapter's term for the whole of I.
    """
    lora_b = None if p.down.lora_b is None else p.down.lora_b.clone()
    for other in set(range(size)) - {rank}:
        if lora_b is not None:
            lora_b.chunk(size, 2)[other].zero_()
    weight = p.down.storage.zero_codes(p.down)
    weight.chunk(size, 2)[rank].copy_(p.down.weight.chunk(size, 2)[rank])
    rule = p.down.input_quantization
    if rule and rule.group is None and rule.scaling not in ("tensor", "static"):
        rule = replace(rule, group=p.intermediate // size)  # a rank's row is its slice
    bias = p.down.bias if rank == 0 else None
    down = replace(p.down, weight=weight, lora_b=lora_b, bias=bias, input_quantization=rule)
    return replace(p, down=down, shared=tensor_shard(p, rank, size).shared)
