"""The forward pass of Axolotl's ScatterMoE-LoRA, run from the source in its wheel. It needs no GPU.

pip download --no-deps axolotl==0.21.0 && unzip -q axolotl-*.whl -d peers
PYTHONPATH=peers moecheck check --target examples/axolotl_scattermoe.py:FUSED
PYTHONPATH=peers moecheck check --target examples/axolotl_scattermoe.py:MANY_ADAPTERS
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moecheck import Precision, Problem, Projection, Supports, Unsupported
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.target import FunctionTarget
from moecheck.targets.stand_ins import SourceTree

_PACKAGE = "axolotl.integrations.kernels.libs.scattermoe_lora"
_tree = SourceTree([f"{_PACKAGE}.parallel_linear_lora", f"{_PACKAGE}.multi_lora"], stand_ins={})
_single, _multi = _tree.modules

# A projection of rows that each serve k pairs, with a row for each pair in the result.
Project = Callable[[Projection, Tensor, int], Tensor]


def fused(p: Problem) -> Tensor:
    """The kernel that adds one adapter's term inside the base matmul, called for the tokens of each slot in turn."""
    out, slots = torch.empty_like(p.x), _slots(p)
    for slot in slots.unique().tolist():
        out[slots == slot] = _with_one_adapter(p.select(slots == slot), slot)
    return out


def _with_one_adapter(p: Problem, slot: int) -> Tensor:
    ids = p.topk_ids.flatten().long()
    experts, _, pairs, offsets, _ = _multi.build_multilora_routing(ids, torch.zeros_like(ids), p.experts, 1)

    def project(q: Projection, v: Tensor, k: int) -> Tensor:
        has_adapter = slot < p.slots and q.lora_a is not None
        factors = _stacked(q.lora_a[slot], q.lora_b[slot]) if has_adapter else (None, None)
        return _single.parallel_linear_lora(v, q.weight.mT, k, experts, pairs, offsets, *factors, expert_biases=q.bias)

    return _layer(p, project)


def many_adapters(p: Problem) -> Tensor:
    """All adapters at once, in three matmuls a projection. Tokens with no adapter get one more, of zeros."""
    if any(q.bias is not None for q in p.projections.values()):
        raise Unsupported("scatter2scatter_multilora takes no bias")
    if not p.slots or not p.tokens:
        return fused(p)
    slots = _slots(p).repeat_interleave(p.top_k)
    routing = _multi.build_multilora_routing(p.topk_ids.flatten().long(), slots.long(), p.experts, p.slots + 1)

    def by_expert_then_slot(factor: Tensor) -> Tensor:
        return torch.cat([factor, torch.zeros_like(factor[:1])]).transpose(0, 1).flatten(0, 1)

    def project(q: Projection, v: Tensor, k: int) -> Tensor:
        if q.lora_a is None:
            experts, _, pairs, offsets, _ = routing
            return _single.parallel_linear_lora(v, q.weight.mT, k, experts, pairs, offsets)
        factors = _stacked(by_expert_then_slot(q.lora_a), by_expert_then_slot(q.lora_b))
        return _multi.scatter2scatter_multilora(v, q.weight.mT, k, *routing, *factors)

    return _layer(p, project)


def _slots(p: Problem) -> Tensor:
    """Each token's slot, or L where it has no adapter or a disabled one."""
    enabled = torch.nn.functional.pad(p.slot_enabled, (0, 1))  # slot −1 reads the padding
    return torch.where(enabled[p.token_slot], p.token_slot, p.slots)


def _stacked(lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """[groups, R, in] and [groups, out, R] as Axolotl holds them: [groups·R, in] and [out, groups·R]."""
    return lora_a.flatten(0, 1), lora_b.transpose(0, 1).flatten(1)


def _layer(p: Problem, project: Project) -> Tensor:
    with _tree.importable():
        gate = None if p.gate is None else project(p.gate, p.x, p.top_k)
        down = project(p.down, p.activation(gate, project(p.up, p.x, p.top_k)), 1)
    return (down.unflatten(0, p.topk_ids.shape) * p.topk_weights[..., None]).sum(1).to(p.x.dtype)


_SUPPORTS = Supports(weight_formats=("plain",), activations=ALL_ACTIVATIONS, expert_map=False)
FUSED = FunctionTarget(fused, _SUPPORTS, Precision(tf32=True), source=_single.__file__)
MANY_ADAPTERS = replace(FUSED, function=many_adapters, supports=replace(_SUPPORTS, bias=False))
