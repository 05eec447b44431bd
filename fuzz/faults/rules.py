"""Five published ways to accept a kernel's output. Each takes the output, a baseline, and eager torch's output."""

from collections.abc import Callable

from torch import Tensor

Rule = Callable[[Tensor, Tensor, Tensor], bool]


def flash_attention(out: Tensor, baseline: Tensor, eager: Tensor) -> bool:
    """The largest error is at most twice that of eager torch in the same dtype."""
    return bool((out - baseline).abs().max() <= 2 * (eager - baseline).abs().max())


def triton_kernels(out: Tensor, baseline: Tensor, _: Tensor) -> bool:
    """Errors over max(|baseline|, its rms) stay under 2e-2, and their rms under 4e-3."""
    relative = (out - baseline).abs() / baseline.abs().clamp(min=float(baseline.square().mean().sqrt()) + 1e-30)
    return bool(relative.max() <= 2e-2 and relative.square().mean().sqrt() <= 4e-3)


def flashinfer(out: Tensor, baseline: Tensor, _: Tensor) -> bool:
    """The rule of FlashInfer's MoE fuzz test."""
    return bool(((out - baseline).abs() <= 0.05 * baseline.abs().max() + 1e-3 + 0.05 * baseline.abs()).all())


def vllm_lora(out: Tensor, baseline: Tensor, _: Tensor) -> bool:
    """atol = rtol = 1e-2, as in vLLM's test of its MoE LoRA kernel."""
    return bool(((out - baseline).abs() <= 1e-2 + 1e-2 * baseline.abs()).all())


def vllm_moe(out: Tensor, baseline: Tensor, _: Tensor) -> bool:
    """atol = 2e-2, as in vLLM's test of its fused MoE."""
    return bool(((out - baseline).abs() <= 2e-2).all())


RULES: dict[str, Rule] = {
    "FlashAttention": flash_attention,
    "triton_kernels": triton_kernels,
    "FlashInfer": flashinfer,
    "vLLM LoRA": vllm_lora,
    "vLLM MoE": vllm_moe,
}
