"""SGLang's MoE paths, called as its layers call them. Bug reports copy these functions, so each has its own imports.

`t` holds the tensors under SGLang's names, and `s` the settings. A path does what SGLang does once for a model or a
batch, and returns what it does in each layer, which is all that a benchmark times.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def start() -> None:
    """One rank and no server. Three modules that would import most of SGLang give only a record and two answers."""
    import sys
    from types import SimpleNamespace

    stand_ins: dict[str, Any] = {
        "sglang.srt.layers.moe.token_dispatcher.standard": SimpleNamespace(StandardCombineInput=SimpleNamespace),
        "sglang.srt.layers.moe.topk": SimpleNamespace(TopKOutputChecker=SimpleNamespace(format_is_standard=bool)),
        "sglang.srt.model_executor.runner": SimpleNamespace(get_is_capture_mode=lambda: False),
    }
    sys.modules.update(stand_ins | sys.modules)

    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()

    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    fused_moe.get_parallel = lambda: SimpleNamespace(tp_group=None)
    fused_moe.is_allocation_symmetric = lambda: False


def runner_arguments(t: dict[str, Tensor], s: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The dispatcher's output, the weights and the config."""
    from collections import namedtuple
    from types import SimpleNamespace

    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo

    TopKOutput = namedtuple("TopKOutput", "topk_weights topk_ids router_logits")
    routing = TopKOutput(t["topk_weights"], t["topk_ids"], None)
    weights = {name: t[name] for name in TritonMoeQuantInfo.__dataclass_fields__ if name in t}
    return (
        SimpleNamespace(hidden_states=t["x"], topk_output=routing, hidden_states_pre_quant=None),
        TritonMoeQuantInfo(**weights, **s["quantization"]),
        MoeRunnerConfig(**s["config"], inplace=False),
    )


def call_once(t: dict[str, Tensor], s: dict[str, Any]) -> Tensor:
    return globals()[s["path"]](t, s)()


def fused_experts(t: dict[str, Tensor], s: dict[str, Any]) -> "Callable[[], Tensor]":
    from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton

    arguments = runner_arguments(t, s)
    return lambda: fused_experts_none_to_triton(*arguments).hidden_states


def lora_hooks(t: dict[str, Tensor], s: dict[str, Any]) -> "Callable[[], Tensor]":
    """As `MoeRunner.run` does with adapters. Each token is a request, and a slot of rank 0 is the base model."""
    from sglang.srt.layers.moe.moe_runner.triton import TritonRunnerCore, pre_permute_standard_to_triton
    from sglang.srt.lora.lora_moe_runners import LoRAInfo, build_lora_hooks

    dispatched, weights, config = runner_arguments(t, s)
    slots, ranks = t["token_slot"], t["lora_ranks"]
    is_used = torch.isin(torch.arange(len(ranks), device=slots.device), slots) & (ranks > 0)
    adapters = LoRAInfo(
        **{f"{name}_weights": t[name] for name in ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")},
        seg_indptr=torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device),
        req_to_lora=slots,
        lora_ranks=ranks,
        adapter_enabled=is_used.int(),
        token_lora_mapping=torch.where(ranks[slots] > 0, slots, -1),
        max_lora_rank=t["down_lora_a"].shape[2],
        num_experts=config.num_experts,
        has_active_lora=bool(is_used.any()),
        experts_shared_outer_loras=s["shared_outer"],
        lora_use_virtual_experts=s["virtual_experts"],
    )

    def call() -> Tensor:
        state: dict[str, Any] = {}
        aligned = pre_permute_standard_to_triton(dispatched, weights, config, state)
        hooks = build_lora_hooks(t["x"], adapters, t["topk_ids"])
        return TritonRunnerCore(config).run(aligned, weights, state, hooks=hooks).hidden_states

    return call


def lora_runner(t: dict[str, Tensor], s: dict[str, Any]) -> "Callable[[], Tensor]":
    """`MoeLoraRunner` with `--moe-runner-backend lora_triton`, and its plans for Hopper."""
    from sglang.kernels.ops.lora.moe.activation import ActivationFn
    from sglang.srt.lora.moe.base_gemm_provider.triton import TritonBf16PairProvider
    from sglang.srt.lora.moe.plan import resolve_plans
    from sglang.srt.lora.moe.quant_info import MoeLoraBf16QuantInfo
    from sglang.srt.lora.moe.runner import MoeLoraBatch, MoeLoraRunner

    dispatched, _, config = runner_arguments(t, s)
    E, H, I = t["w2_weight"].shape
    sizes = {"num_local_experts": E, "hidden_size": H}
    provider = TritonBf16PairProvider(
        MoeLoraBf16QuantInfo(w13_weight=t["w13_weight"], w2_weight=t["w2_weight"], intermediate_size=I, **sizes)
    )
    runner = MoeLoraRunner(
        providers={"expert_major": provider, "route_major": provider},
        top_k=t["topk_ids"].shape[1],
        routed_scaling_factor=None,
        activation=ActivationFn.parse(config.activation),
        is_gated=config.is_gated,
    )
    runner._allocate_output = lambda **_: torch.empty_like(t["x"])  # its own asks for the tensor-parallel group
    mode = {"is_prefill": s["prefill"], "use_cuda_graph": s.get("for_graph", False)}
    if "token_slot" not in t:
        return lambda: runner.run_base_only(dispatched, **mode).hidden_states
    runner.physical_rank = t["down_lora_a"].shape[2]
    runner.plans = resolve_plans(
        architecture="sm90",
        is_shared_outer=s["shared_outer"],
        physical_rank=runner.physical_rank,
        activation=runner.activation,
        quant_family="bf16",
        vendor="triton",
        **sizes,
    )
    batch = MoeLoraBatch(
        **{name: t[name] for name in ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")},
        token_lora_mapping=torch.where(t["lora_ranks"][t["token_slot"]] > 0, t["token_slot"], -1),
        **mode,
    )

    def call() -> Tensor:
        runner.workspace.routes.clear()  # or the sorting of one call would serve the next
        return runner.run(dispatched, batch).hidden_states

    return call
