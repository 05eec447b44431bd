"""The reference against code that we did not write: transformers' MoE blocks under PEFT's adapters."""

from dataclasses import replace

import peft
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moecheck import Activation, Problem, Projection, reference
from moecheck.core.formats.mxfp4 import decode_mxfp4
from tests.families import FAMILIES, E, H, I, moe_block, small_model

RANKS, ALPHA, T = (4, 7), 6, 30


def adapted_block(family, dtype=torch.float64):
    model = small_model(family, dtype)
    targets = ["layers.1.mlp.experts.gate_up_proj", "layers.1.mlp.experts.down_proj"]
    if family == "granitemoe":
        targets = [name.replace("mlp", "block_sparse_moe") for name in targets]
    block = moe_block(model)
    experts = block.experts
    configs = [peft.LoraConfig(r=r, lora_alpha=ALPHA, target_modules=[], target_parameters=targets) for r in RANKS]
    return model, block, experts, configs


def run_with_adapter(family, slot, x):
    """The block's output, its routing, and its tensors as a one-slot problem. PEFT takes one such adapter a model."""
    model, block, experts, configs = adapted_block(family)
    factors = {"gate_up_proj": (None, None), "down_proj": (None, None)}
    if slot >= 0:
        peft.get_peft_model(model, configs[slot]).double()
        wrapper = block.experts
        while wrapper is not experts:
            a, b = (
                wrapper.lora_A["default"].weight.data.normal_(std=0.2),
                wrapper.lora_B["default"].weight.data.normal_(std=0.2),
            )
            factors[wrapper.parameter_name] = per_expert(
                a, b, RANKS[slot], H if wrapper.parameter_name == "gate_up_proj" else I
            )
            wrapper = wrapper.base_layer
    seen = []
    block.experts.register_forward_pre_hook(
        lambda _, args, kwargs: seen.extend([*args, *kwargs.values()]), with_kwargs=True
    )
    with torch.no_grad():
        out = block(x[None])
        out = (out[0] if family == "gpt_oss" else out)[0]
        if family == "deepseek_v3":
            out = out - block.shared_experts(x)
    return out, seen[1], seen[2], experts, factors, block


def per_expert(a, b, rank, inputs):
    """PEFT's A is blocked by expert and its B interleaved; which of them is the input side depends on the release."""
    a, b = a.view(E, rank, -1), b.view(-1, rank, E).permute(2, 0, 1)
    a, b = (a, b) if a.shape[2] == inputs else (b.mT, a.mT)
    pad = max(RANKS) - rank
    return torch.nn.functional.pad(a, (0, 0, 0, pad)), torch.nn.functional.pad(b * ALPHA / rank, (0, pad))


def as_problem(family, x, ids, weights, experts, slots, token_slot):
    oss = family == "gpt_oss"

    def projection(name, rows):
        weight, bias = getattr(experts, name).data, getattr(experts, f"{name}_bias", None)
        a, b = (torch.stack([factors[name][side] for factors in slots]) for side in (0, 1))
        return Projection(
            (weight.mT if oss else weight)[:, rows], None, bias.data[:, rows] if oss else None, a, b[:, :, rows]
        )

    gate, up = (slice(0, None, 2), slice(1, None, 2)) if oss else (slice(I), slice(I, None))
    projections = projection("gate_up_proj", gate), projection("gate_up_proj", up), projection("down_proj", slice(None))
    activation = Activation("swiglu_oai" if oss else "silu")
    return Problem(
        x, ids.int(), weights, *projections, activation, token_slot, torch.ones(len(slots), dtype=torch.bool)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layer_and_the_router_match_transformers_with_peft(family):
    x = torch.randn(T, H, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    token_slot = torch.arange(T, dtype=torch.int32) % 3 - 1
    runs = [run_with_adapter(family, slot, x) for slot in (-1, 0, 1)]
    theirs = torch.stack([run[0] for run in runs])[token_slot + 1, torch.arange(T)]
    _, ids, weights, experts, _, block = runs[0]
    assert (theirs - runs[0][0])[token_slot >= 0].norm() > 0.1 * theirs.norm()

    # With the block's own routing everything is float64.
    p = as_problem(family, x, ids, weights, experts, [run[4] for run in runs[1:]], token_slot)
    assert (reference.layer(p) - theirs).abs().max() < 1e-10

    # With ours: all routers but gpt-oss's compute in float32 inside, and can be held only to that.
    router = block.router if hasattr(block, "router") else block.gate
    logits = torch.nn.functional.linear(x, router.weight.double(), getattr(router, "bias", None)).detach()
    our_ids, our_weights = reference.route(
        FAMILIES[family][1], logits, getattr(router, "e_score_correction_bias", None)
    )
    assert torch.equal(our_ids.sort().values, ids.sort().values.int())
    ours = reference.layer(replace(p, topk_ids=our_ids, topk_weights=our_weights))
    assert (ours - theirs).abs().max() < (1e-10 if family == "gpt_oss" else 1e-6 * theirs.abs().max())


def test_gelu_matches_transformers():
    from transformers.activations import ACT2FN

    gate = torch.linspace(-9, 9, 101, dtype=torch.float64)
    assert torch.allclose(
        reference.activate(Activation("gelu"), gate, gate.flip(0)), ACT2FN["gelu_python"](gate) * gate.flip(0), 0, 1e-12
    )


def test_mxfp4_decoding_matches_transformers():
    blocks = torch.arange(256, dtype=torch.uint8).repeat(14).view(1, 14, 16, 16)
    scales = torch.arange(14, 238, dtype=torch.uint8).view(1, 14, 16)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.cpu()
    assert torch.equal(reference.dequantize(blocks.flatten(2), scales), theirs.double())
    assert torch.equal(decode_mxfp4(blocks.flatten(2), scales), theirs)
