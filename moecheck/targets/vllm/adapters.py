"""Adapters as vLLM's `FusedMoEWithLoRA` holds them."""

import threading
from typing import Any

import torch
from torch import Tensor

from moecheck.core.layouts import grown, joined
from moecheck.core.problem import Group, Problem
from moecheck.targets.vllm.library import MOE, call_with_known, find, takes

LORA_OP = "lora.ops.triton_ops.fused_moe_lora_op"
_BUFFER_RANKS = (1, 8, 16, 32, 64, 128, 256)
_current = threading.local()  # ranks that take turns are threads


def context_class() -> Any:
    return find("MoELoRAContext", f"{MOE}.experts.lora_context", f"{MOE}.lora_context")


def is_recent() -> bool:
    """Whether adapters go with expert parallelism, shared factors, and separate gate and up under gpt-oss."""
    return takes(context_class(), "enable_moe_shared_loras")


class TokenMap:
    """vLLM prepares this once a step, not once a layer. So it is prepared again only when the slots have changed."""

    def __init__(self, slots: int, tokens: int, device: torch.device) -> None:
        self.room = max(tokens, 2**13)
        config = find("LoRAConfig", "config.lora")(max_loras=slots)
        self.punica = find("PunicaWrapperGPU", "lora.punica_wrapper.punica_gpu")(
            self.room, 1, device, lora_config=config
        )
        self.enabled = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self._last: list[tuple[Tensor, int]] = []

    def update(self, token_slot: Tensor, slot_enabled: Tensor) -> None:
        now = [(tensor, tensor._version) for tensor in (token_slot, slot_enabled)]
        if [(id(tensor), edits) for tensor, edits in now] != [(id(tensor), edits) for tensor, edits in self._last]:
            self.punica.token_mapping_meta.prepare_tensors(token_slot)
            self.enabled[:-1] = slot_enabled
            self._last = now


class Adapters:
    def __init__(self, p: Problem, interleaved: bool, dual_stream: bool = False) -> None:
        self._interleaved, self._group = interleaved, p.tp_group
        self._one_slice, self._shared = p.shared_a and p.gate is not None, p.shared_factors
        self._shards = p.tp_group.size if p.tp_group else 1
        self._rank = p.rank
        if not takes(find("LoRAConfig", "config.lora"), "max_expert_lora_rank"):
            self._rank = next((R for R in _BUFFER_RANKS if p.rank <= R and R % self._shards == 0), p.rank)
        self._buffers = {name: tuple(t.clone() for t in tensors) for name, tensors in self._stacked(p).items()}
        self._tokens = TokenMap(p.slots, p.tokens, p.x.device)
        dual = (dual_stream or find("VLLM_LORA_ENABLE_DUAL_STREAM", "envs")) and not p.tp_group
        self.context = call_with_known(
            context_class(),
            **self._buffers,
            adapter_enabled=self._tokens.enabled,
            max_loras=p.slots,
            top_k=p.top_k,
            w13_num_slices=len(self._buffers["w13_lora_a_stacked"]),
            fully_sharded=p.tp_group is not None,
            tp_rank=p.tp_group.rank if p.tp_group else 0,
            tp_size=self._shards,
            local_num_experts=p.local_experts,
            punica_wrapper=self._tokens.punica,
            use_tuned_config=bool(find("environment_variables", "envs")["VLLM_TUNED_CONFIG_FOLDER"]()),
            enable_moe_shared_loras=self._shared,
            aux_stream=torch.cuda.Stream() if dual else None,
            events=tuple(torch.cuda.Event() for _ in range(4)) if dual else None,
        )

    def load(self, p: Problem) -> None:
        for name, tensors in self._stacked(p).items():
            for buffer, tensor in zip(self._buffers[name], tensors, strict=True):
                buffer.copy_(tensor)

    def before_call(self, p: Problem) -> None:
        if p.tokens > self._tokens.room:
            self._tokens = TokenMap(p.slots, p.tokens, p.x.device)
            self.context.punica_wrapper, self.context.adapter_enabled = self._tokens.punica, self._tokens.enabled
        self._tokens.update(p.token_slot, p.slot_enabled)
        if self._group:
            _current.group = self._group
            namespace = find("_get_ptr", LORA_OP).__globals__
            namespace["tensor_model_parallel_all_reduce"] = _all_reduce
            namespace["tensor_model_parallel_all_gather"] = _all_gather

    def _stacked(self, p: Problem) -> dict[str, tuple[Tensor, ...]]:
        R, own = self._rank, self._rank // self._shards
        firsts: list[Any] = [q for name, q in p.projections.items() if name != "down"]
        down: Any = p.down
        stored = slice(1 if self._shared else None)  # the experts of a factor that all may share
        a = [grown(q.lora_a, own, p.hidden)[:, stored] for q in firsts]
        # Each rank's share of A is padded by itself, so B's columns are too.
        b = [grown(q.lora_b.unflatten(3, (self._shards, -1)), own).flatten(3) for q in firsts]
        if self._one_slice:
            a, b = a[:1], [joined(b[0], b[1], 2, self._interleaved)]
        stacked = {
            "w13_lora_a_stacked": a,
            "w13_lora_b_stacked": b,
            "w2_lora_a_stacked": [grown(down.lora_a, R, p.intermediate)],
            "w2_lora_b_stacked": [grown(down.lora_b, R)[:, stored]],
        }
        return {name: tuple(each.contiguous() for each in tensors) for name, tensors in stacked.items()}


def _all_reduce(tensor: Tensor) -> Tensor:
    return _current.group.all_reduce(tensor)


def _all_gather(tensor: Tensor) -> Tensor:
    """With the strides that vLLM's communicator gives: it gathers along a new first dimension, and moves that."""
    group: Group = _current.group
    return group.all_gather(tensor[None], 0).movedim(0, -2).reshape(*tensor.shape[:-1], -1)
