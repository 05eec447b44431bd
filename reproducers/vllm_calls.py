"""vLLM's MoE layer and LoRA kernel on random tensors, with no engine. Nothing here imports moecheck."""

import importlib
import importlib.util
import inspect
from types import SimpleNamespace

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.v1.worker.workspace import init_workspace_manager

MOE = "vllm.model_executor.layers.fused_moe"
QUANTIZATION = "vllm.model_executor.layers.quantization.utils"
DEVICE = torch.device("cuda", 0)
_CLASSES = {
    "triton": ("TritonExperts", "experts.triton_moe", "fused_moe"),
    "marlin": ("MarlinExperts", "experts.marlin_moe", "fused_marlin_moe"),
    "unfused": ("UnfusedOAITritonExperts", "experts.gpt_oss_triton_kernels_moe"),
    "fused": ("OAITritonExperts", "experts.gpt_oss_triton_kernels_moe"),
    "context": ("MoELoRAContext", "experts.lora_context", "lora_context"),
}

_configured = set_current_vllm_config(VllmConfig())
_configured.__enter__()
init_workspace_manager(DEVICE)
torch.manual_seed(0)


def random(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).to(dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def error(output, right):
    """Relative, in the L2 norm."""
    return float((output.double() - right.double()).norm() / right.double().norm())


def punica(slots, token_slot):
    kind = importlib.import_module("vllm.lora.punica_wrapper.punica_gpu").PunicaWrapperGPU
    wrapper = kind(max(1024, len(token_slot)), 1, DEVICE, lora_config=LoRAConfig(max_loras=slots))
    wrapper.token_mapping_meta.prepare_tensors(integers(token_slot))
    return wrapper


def lora_term(x, a, b, **options):
    """`fused_moe_lora` for one slot and one expert that all tokens take. `a` and `b` list the slices."""
    T, wrapper = len(x), punica(1, [0] * len(x))
    enabled, tile = integers([1, 0]), {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32}
    _, ids, experts, count = wrapper.moe_lora_align_block_size(integers([[0]] * T), T, 16, 1, 1, enabled)
    out = x.new_zeros(T, 1, sum(each.shape[2] for each in b))
    weights, rank = torch.ones(T, 1, device=DEVICE), a[0].shape[2]
    wrapper.add_lora_fused_moe(
        out, x, a, b, weights, ids[None], experts[None], count, rank, 1, tile, tile, enabled, **options
    )
    return out[:, 0]


def right_term(x, a, b):
    return torch.cat([x.double() @ p[0, 0].double().T @ q[0, 0].double().T for p, q in zip(a, b, strict=True)], 1)


def marlin_by_row(x, code, scale, size=256):
    """One output of vLLM 0.35's Marlin matmul in float16, where all inputs, INT4 codes and scales are equal."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    def full(shape, value, dtype=torch.float16):
        return torch.full(shape, value, dtype=dtype, device=DEVICE)

    words = full((1, size // 16, 8 * size), 0x11 * (code + 8), torch.uint8).view(torch.int32)
    aligned = (integers([0] + [1] * 7), integers([0]), integers([8]))
    workspace = importlib.import_module(f"{QUANTIZATION}.marlin_utils").get_marlin_workspace(DEVICE)
    out = ops.moe_wna16_marlin_gemm(
        *(full((1, size), x), full((1, size), 0), words, None, full((1, 1, size), scale), None, None, workspace),
        *(*aligned, full((1, 1), 1, torch.float32)),
        moe_block_size=8,
        top_k=1,
        mul_topk_weights=False,
        b_q_type=scalar_types.uint4b8,
        size_m=1,
        size_n=size,
        size_k=size,
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
    )
    return float(out[0, 0])


class Layer:
    """Top-1 experts of that back end. With `token_slot`, one adapter of rank 8."""

    def __init__(self, backend, E=1, H=256, I=256, token_slot=None):
        config = importlib.import_module(f"{MOE}.config")
        kinds = importlib.import_module(f"{MOE}.activation").MoEActivation
        self.activation, self.E = kinds.SWIGLUOAI if backend == "fused" else kinds.SILU, E
        self.w13, self.w2, self.quant = _weights(backend, config, E, H, I)
        sizes = {"num_experts": E, "num_local_experts": E, "num_logical_experts": E, "experts_per_token": 1}
        sizes |= {"hidden_dim": H, "intermediate_size": I, "intermediate_size_per_partition": I}
        moe_config = _make(
            config.FusedMoEConfig,
            **sizes,
            activation=self.activation,
            device=DEVICE,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
        )
        experts = _class(backend)(moe_config, self.quant)
        if token_slot is not None:
            self.punica = punica(1, token_slot)
            experts.set_lora_context(_adapter(self.punica, E, H, I))
        around = importlib.import_module(f"{MOE}.prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular()
        self.kernel = importlib.import_module(f"{MOE}.modular_kernel").FusedMoEKernel(around, experts)

    def __call__(self, x, weight=1.0, weight_on_input=False, ids_dtype=torch.int32):
        ids, weights = integers([[self.E - 1]] * len(x)).to(ids_dtype), torch.full((len(x), 1), weight, device=DEVICE)
        return self.kernel.apply(
            x, self.w13, self.w2, weights, ids, self.activation, self.E, None, weight_on_input
        ).clone()


def _class(name):
    kind, *modules = _CLASSES[name]
    found = (module for module in modules if importlib.util.find_spec(f"{MOE}.{module}"))
    return getattr(importlib.import_module(f"{MOE}.{next(found)}"), kind)


def _make(kind, **arguments):
    return kind(**{name: value for name, value in arguments.items() if name in inspect.signature(kind).parameters})


def _adapter(wrapper, E, H, I):
    return _class("context")(
        w13_lora_a_stacked=(random(1, E, 8, H), random(1, E, 8, H)),
        w13_lora_b_stacked=(random(1, E, I, 8), random(1, E, I, 8)),
        w2_lora_a_stacked=(random(1, E, 8, I),),
        w2_lora_b_stacked=(random(1, E, H, 8),),
        adapter_enabled=integers([1, 0]),
        max_loras=1,
        top_k=1,
        w13_num_slices=2,
        fully_sharded=False,
        tp_rank=0,
        tp_size=1,
        local_num_experts=E,
        punica_wrapper=wrapper,
        use_tuned_config=False,
    )


def _weights(backend, config, E, H, I):
    if backend == "triton":
        return random(E, 2 * I, H), random(E, H, I), config.FUSED_MOE_UNQUANTIZED_CONFIG
    shapes = ((E, 2 * I, H), (E, H, I))
    codes = [torch.randint(256, (e, n, k // 2), dtype=torch.uint8, device=DEVICE) for e, n, k in shapes]
    scales = [torch.full((e, n, k // 32), 122, dtype=torch.uint8, device=DEVICE) for e, n, k in shapes]
    if backend == "marlin":
        prepare = importlib.import_module(f"{QUANTIZATION}.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin
        w13, w2, *rest = prepare(SimpleNamespace(params_dtype=torch.bfloat16), *codes, *scales, None, None)
        return w13, w2, config.mxfp4_w4a16_moe_quant_config(*rest)
    swizzle = importlib.import_module(f"{QUANTIZATION}.mxfp4_utils")._swizzle_mxfp4
    swizzled = [swizzle(*each) for each in zip(codes, scales, strict=True)]
    precision = importlib.import_module("triton_kernels.matmul_ogs").PrecisionConfig
    configs = [precision(weight_scale=scale) for _, _, scale in swizzled]
    return swizzled[0][0], swizzled[1][0], config.mxfp4_w4a16_moe_quant_config(*configs)
