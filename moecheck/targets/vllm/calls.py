"""vLLM's MoE layer as a served model has it. Bug reports copy this code, so each part has its own imports.

`t` holds the tensors: a checkpoint's under `experts.`, the adapters' factors, and the batch. `s` holds the settings.
"""

from typing import Any

import torch
from torch import Tensor


def one_rank(device: torch.device) -> None:
    import tempfile

    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager

    if not distributed.model_parallel_is_initialized():
        store = f"file://{tempfile.mkdtemp(prefix='vllm-')}/rank"
        distributed.init_distributed_environment(1, 0, store, device.index or 0, backend="gloo")
        distributed.initialize_model_parallel(1, 1)
        init_workspace_manager(device)


class Served:
    """vLLM picks the experts class for `--moe-backend`, loads the checkpoint's tensors, and repacks them."""

    def __init__(self, t: dict[str, Tensor], s: dict[str, Any]) -> None:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.config.lora import LoRAConfig
        from vllm.lora.layers.fused_moe import FusedMoEWithLoRA
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
        from vllm.model_executor.layers.quantization import get_quantization_config

        x, self.config, self.room = t["x"], VllmConfig(), 0
        self.config.kernel_config.moe_backend = s["moe_backend"]
        self.config.lora_config = s["lora"] and LoRAConfig(**s["lora"], lora_dtype=x.dtype)
        quantization = s["quantization_config"]
        with set_current_vllm_config(self.config), torch.no_grad():
            one_rank(x.device)
            if quantization:
                quantization = get_quantization_config(quantization["quant_method"]).from_config(quantization)
            with x.device:
                runner = FusedMoEFactory(
                    **s["layer"], params_dtype=x.dtype, quant_config=quantization, prefix="experts"
                )
            self.experts = runner.routed_experts
            if self.experts.quant_method.is_monolithic:
                raise NotImplementedError("this back end routes by itself, and takes no routing")
            stored = ((name.removeprefix("experts."), each) for name, each in t.items() if name.startswith("experts."))
            list(self.experts.load_weights(stored))
            self.experts.quant_method.process_weights_after_loading(self.experts)
            self.adapters = s["lora"] and FusedMoEWithLoRA(runner)
            if self.adapters:
                self.adapters.create_lora_weights(s["lora"]["max_loras"], self.config.lora_config)
        self.set_adapters(t)

    def set_adapters(self, t: dict[str, Tensor]) -> None:
        for slot in range(len(t["slot_enabled"]) if self.adapters else 0):
            a, b = ([t[f"{name}.lora_{factor}"][slot] for name in ("w1", "w2", "w3")] for factor in "ab")
            self.adapters.set_lora(slot, a, b)

    def __call__(self, t: dict[str, Tensor]) -> Tensor:
        return self.bound(t)[1]()[:, : t["x"].shape[1]]

    def bound(self, t: dict[str, Tensor]) -> tuple[Tensor, Any]:
        """Does what vLLM does once for a batch. Returns the padded x, and what it then does in each layer."""
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context
        from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

        T, H = t["x"].shape
        if self.adapters and self.room <= T:
            self.room = max(2 * T, 2**13)
            punica = PunicaWrapperGPU(self.room, 1, t["x"].device, lora_config=self.config.lora_config)
            self.adapters.set_mapping(punica)
        if self.adapters:
            self.adapters.adapter_enabled[:-1] = t["slot_enabled"]
            self.adapters.punica_wrapper.token_mapping_meta.prepare_tensors(t["token_slot"])
        # Its runner pads x as the back end needs, and lets a kernel overwrite it.
        x = torch.nn.functional.pad(t["x"], (0, self.experts.moe_config.hidden_dim - H)).clone()
        ids = t["topk_ids"].to(self.experts.quant_method.topk_indices_dtype or torch.int32)

        def call() -> Tensor:
            with set_current_vllm_config(self.config), set_forward_context(None, self.config, num_tokens=T):
                return self.experts.forward_modular(x, t["topk_weights"], ids)

        return x, call


def call_once(t: dict[str, Tensor], s: dict[str, Any]) -> Tensor:
    return Served(t, s)(t)
