"""SGLang's model and LoRA manager in this process, with no scheduler, and seeded batches for their MoE layers.

The loaders, the pool of slots and the LoRA-wrapped layers are SGLang's own. Attention and the router do not run.
"""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from moecheck.core.dtypes import dtype_name
from moecheck.core.errors import InputError
from moecheck.engines.sglang import holdings
from moecheck.engines.sglang.listening import moe_layers
from moecheck.targets.sglang import library


def load(
    checkpoint: str, adapters: Sequence[str], dtype: torch.dtype, device: torch.device, arguments: Mapping[str, Any]
) -> Any:
    """Its `LoRAManager`. `arguments` are the user's own for `ServerArgs`, and take the place of these."""
    library.folder()
    if not adapters:
        raise InputError("SGLang is audited from its layers with adapters, so it needs an --adapter")
    usual = {
        "model_path": checkpoint,
        "dtype": dtype_name(dtype),
        "device": device.type,
        "load_format": "safetensors",
        "moe_runner_backend": "triton",
        "lora_backend": "triton_v2" if str(arguments.get("moe_runner_backend")).startswith("lora_") else "triton",
        "enable_lora": True,
        "lora_paths": [f"{number}={path}" for number, path in enumerate(adapters)],
        "max_device_loras": len(adapters) + 1,  # the base model takes a slot
        "disable_shared_experts_fusion": True,
    }
    try:
        return _manager(usual | dict(arguments), device)
    except (
        Exception
    ) as error:  # its imports, validators, each family's code and each runner have their own ways to fail
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        raise InputError(f"SGLang could not load {checkpoint} with its adapters ({cause})") from error


def run(manager: Any, tokens: int) -> None:
    """Every adapter and none, as a prefill and as a step of decoding. Then each under a new id, in another's slot."""
    first = list(manager.lora_refs)
    step(manager, [None, *first], tokens)
    step(manager, [None, *first], 1)
    for old in first:  # so that they are evicted in this order
        step(manager, [None, old], 1)
    for old in [*first[1:], *first[:1]]:
        step(manager, [None, added(manager, manager.lora_refs[old].lora_path)], 1)


def added(manager: Any, path: str) -> str:
    """The id under which that adapter is now loaded."""
    from sglang.srt.lora.lora_registry import LoRARef

    reference = LoRARef(lora_name=str(len(manager.lora_refs)), lora_path=path, pinned=False)
    if not (result := manager.load_lora_adapter(reference)).success:
        raise InputError(f"SGLang could not load {path} ({result.error_message})")
    return reference.lora_id


@torch.inference_mode()
def step(manager: Any, requests: Sequence[str | None], length: int) -> None:
    """Call every MoE layer on `length` tokens for each request, which is an adapter's id or None."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    T, lengths = length * len(requests), [length] * len(requests)
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND if length > 1 else ForwardMode.DECODE,
        batch_size=len(requests),
        lora_ids=list(requests),
        extend_num_tokens=T,
        extend_seq_lens=torch.tensor(lengths, dtype=torch.int32, device=manager.device),
        extend_seq_lens_cpu=lengths,
        seq_lens_sum=T,
        **dict.fromkeys(("input_ids", "req_pool_indices", "seq_lens", "out_cache_loc")),  # those are for attention
    )
    try:
        manager.fetch_new_loras(set(requests))
        manager.prepare_lora_batch(batch)
        for layer, module in moe_layers(manager.base_model).items():
            config, generator = holdings.unwrapped(module).moe_runner_config, torch.Generator().manual_seed(layer)
            x = torch.randn(T, manager.base_hf_config.hidden_size, generator=generator)
            logits = torch.randn(T, config.num_experts, generator=generator).to(manager.device)
            best, ids = logits.topk(config.top_k)
            module(x.to(manager.device, manager.dtype), StandardTopKOutput(best.softmax(1), ids.int(), logits))
    except (ValueError, RuntimeError, AssertionError) as error:  # such as an adapter that its pool cannot hold
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        raise InputError(f"SGLang could not run its MoE layers ({cause})") from error


def _manager(settings: dict[str, Any], device: torch.device) -> Any:
    from sglang.srt import distributed
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.model_loader import get_model
    from sglang.srt.runtime_context import SpawnRanks, get_lora, publish
    from sglang.srt.server_args import ServerArgs

    server = ServerArgs(**settings)
    server.resolve_once()
    server.check_server_args()
    publish(server, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=device.index or 0))
    store = f"file://{tempfile.mkdtemp(prefix='sglang-')}/rank"
    distributed.init_distributed_environment(1, 0, store, device.index or 0, backend="gloo")
    distributed.initialize_model_parallel()
    initialize_moe_config()
    config, loading = ModelConfig.from_server_args(server), LoadConfig(load_format=settings["load_format"])
    initialize_dp_attention(server_args=server)
    model = get_model(model_config=config, load_config=loading, device_config=DeviceConfig(device.type))
    lora = get_lora()
    return LoRAManager(
        base_model=model,
        base_hf_config=config.hf_config,
        max_device_loras=lora.max_device_loras,
        load_config=loading,
        dtype=config.dtype,
        server_args=server,
        lora_backend=lora.lora_backend,
        max_lora_rank=lora.max_lora_rank,
        target_modules=lora.lora_target_modules,
        lora_paths=lora.lora_paths,
    )
