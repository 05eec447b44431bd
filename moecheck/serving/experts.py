"""The layer as one of vLLM's experts classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Problem
from moecheck.core.tensors import map_tensors
from moecheck.optimized.hopper.requirements import refusal
from moecheck.optimized.moe import MoELayer


def _hollow(tensor: Tensor) -> Tensor:
    """Its shape and dtype, in one element of memory."""
    return tensor.new_empty(()).expand(tensor.shape)


class MoecheckExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    """It holds the only copy of the weights and of the slots."""

    expects_unquantized_inputs = True

    def __init__(self, moe_config: Any, p: Problem, slots: int, rank: int, interleaved: bool) -> None:
        super().__init__(moe_config, FusedMoEQuantConfig.make())
        kernels: Literal["auto", "cuda"] = "auto" if refusal(p, slots) else "cuda"  # for INT4 too, which they round
        self.layer = MoELayer(p, slots, rank, kernels=kernels, batch_invariant=envs.VLLM_BATCH_INVARIANT)
        self._interleaved = interleaved
        self._shapes = p.with_projections(lambda _, q: map_tensors(q, _hollow))
        rules = p.up.input_quantization, p.down.input_quantization
        self.input_rules = rules if all(rules) else None  # for `moecheck.watch`

    def set_slot(self, slot: int, w13_a: Sequence[Tensor], w13_b: Sequence[Tensor], down: Sequence[Tensor]) -> None:
        """Each factor is [1, E or 1, …]. Gate and up have one A and one B together, or one each."""
        p = self._shapes
        is_joined = p.gate is not None and len(w13_a) == 1
        if is_joined:
            w13_a, w13_b = [w13_a[0]] * 2, split_gate_up(w13_b[0], self._interleaved, dim=2)
        factors: dict[str, Any] = {}
        for (name, q), pair in zip(p.projections.items(), [*zip(w13_a, w13_b, strict=True), down], strict=True):
            a, b = (each.expand(1, p.local_experts, -1, -1) for each in pair)
            factors[name] = replace(q, lora_a=a, lora_b=b)
        self.layer.set_slot(slot, replace(p, **factors, slot_enabled=p.slot_enabled.new_ones(1), shared_a=is_joined))

    def apply(
        self, output: Tensor, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, **given: Any
    ) -> None:
        T, context = len(hidden_states), self._lora_context
        if context is None:
            token_slot, enabled = self._shapes.token_slot.new_empty(T), self._shapes.slot_enabled  # neither is read
        else:
            token_slot = context.punica_wrapper.token_mapping_meta.token_lora_mapping[:T]
            enabled = context.adapter_enabled[: context.max_loras]
        p = replace(
            self._shapes,
            x=hidden_states,
            topk_ids=topk_ids,
            topk_weights=topk_weights.to(torch.float32),
            token_slot=token_slot,
            slot_enabled=enabled,
            expert_map=given["expert_map"],
        )
        self.layer(p, out=output)

    def workspace_shapes(self, tokens: int, _width: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def router_weight_application(self) -> Any:
        return modular_kernel.RouterWeightApplication.GEMM1  # with `apply_router_weight_on_input`, that is

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _is_not_asked(*_: Any) -> bool:
        """vLLM asks these of the classes among which it chooses. For this one, `routed.refusal` decides."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_not_asked
    _supports_activation = _supports_parallel_config = _is_not_asked
