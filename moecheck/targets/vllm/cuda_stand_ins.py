"""Plain torch in place of the CUDA operations that vLLM's Triton experts call, with their arguments and roundings."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.alignment import AlignProblem
from moecheck.core.formats.fp8 import FP8_MAX
from moecheck.core.layouts import split_gate_up

_LEAST_TOKEN_SCALE = 1 / (FP8_MAX * 512)  # as in `QuantFP8.forward_native`, the twin that vLLM tests its kernel with


def moe_align_block_size(
    topk_ids: Tensor,
    experts: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    count: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: None = None,
) -> None:
    aligned = reference.align(AlignProblem(topk_ids, None, None, experts, block_size, expert_map))
    _write_alignment(aligned, (sorted_ids, block_experts, count), topk_ids.numel())


def moe_lora_align_block_size(
    topk_ids: Tensor,
    token_slot: Tensor,
    experts: int,
    block_size: int,
    slots: int,
    most_ids: int,
    most_blocks: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    count: Tensor,
    enabled: Tensor,
    present: Tensor,
    expert_map: Tensor | None = None,
) -> None:
    aligned = reference.align(
        AlignProblem(topk_ids, token_slot, enabled[:slots].bool(), experts, block_size, expert_map)
    )
    outputs = (sorted_ids.view(slots, most_ids), block_experts.view(slots, most_blocks), count)
    _write_alignment(aligned, outputs, topk_ids.numel())


def _write_alignment(aligned: tuple[Tensor, ...], outputs: tuple[Tensor, ...], pairs: int) -> None:
    for values, output, filler in zip(aligned, outputs, (pairs, -1, 0), strict=True):
        length = min(values.shape[-1], output.shape[-1])
        output.fill_(filler)[..., :length] = values[..., :length]


def moe_sum(pairs: Tensor, out: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    if topk_ids is not None and expert_map is not None:
        pairs = pairs.masked_fill(((topk_ids < 0) | (expert_map[topk_ids] < 0))[..., None], 0)
    out.copy_(pairs.float().sum(1))


def scaled_fp8_quant(x: Tensor, scale: Tensor | None, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    if scale is None and use_per_token_if_dynamic:
        scale = (x.abs().amax(1, keepdim=True).float() / FP8_MAX).clamp(min=_LEAST_TOKEN_SCALE)
    elif scale is None:
        scale = x.abs().max().float().reshape(1) / FP8_MAX if x.numel() else torch.ones(1)
    return (x.float() * scale.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale


def scaled_int8_quant(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, None]:
    """As vLLM has it for XPU, but for the check, which is the CUDA kernel's."""
    if scale.dtype != torch.float32:
        raise RuntimeError(f"the scale must be float32; got {scale.dtype}")
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale, None


def _rounded_before_up(name: str) -> Any:
    def activate(out: Tensor, gate_up: Tensor) -> None:
        gate, up = gate_up.chunk(2, -1)
        out.copy_(Activation(f"{name}_no_mul")(None, gate.float()).to(up.dtype) * up)

    return activate


def _activate(activation: Activation, out: Tensor, gate_up: Tensor, interleaved: bool = False) -> None:
    out.copy_(activation(*split_gate_up(gate_up.float(), interleaved)))


# What `torch.ops._C` holds.
ACTIVATIONS = SimpleNamespace(
    **{f"{name}_and_mul": _rounded_before_up(name) for name in ("silu", "gelu", "gelu_tanh")},
    swigluoai_and_mul=lambda out, gate_up: _activate(Activation("swiglu_oai"), out, gate_up, interleaved=True),
    silu_and_mul_with_clamp=lambda out, gate_up, limit, alpha, beta: _activate(
        Activation("swiglu_oai", alpha=alpha, limit=limit, beta=beta), out, gate_up
    ),
    situ_and_mul=lambda out, gate_up, gate_cap, up_cap: _activate(
        Activation("situ", gate_cap=gate_cap, up_cap=max(up_cap, 0)), out, gate_up
    ),
)
