import pytest
import torch

from moecheck import Case, InputError, build, from_vllm, judge, reference


def fused(gate, up, dim, interleaved):
    if gate is None:
        return None
    return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1) if interleaved else torch.cat([gate, up], dim)


@pytest.mark.parametrize(
    ("weight_format", "activation"),
    [("plain", "silu"), ("mxfp4", "swiglu_oai"), ("fp8-block", "silu"), ("fp8-channel", "gelu")],
)
def test_tensors_in_vllms_layout_give_the_same_layer(weight_format, activation):
    p = build(Case(9, 64, 128, 4, 2, "bfloat16", weight_format, activation, True, (4, 8), (1,), local_experts=(3, 1)))
    gate, up, down = p.projections.values()
    interleaved = activation == "swiglu_oai"
    made = from_vllm(
        *(p.x, fused(gate.weight, up.weight, 1, interleaved), down.weight, p.topk_weights, p.topk_ids.long()),
        activation="swigluoai" if interleaved else activation,
        w13_scale=fused(gate.scales, up.scales, 1, interleaved),
        w2_scale=down.scales,
        w13_bias=fused(gate.bias, up.bias, 1, interleaved),
        w2_bias=down.bias,
        w13_lora_a=(gate.lora_a, up.lora_a),
        w13_lora_b=fused(gate.lora_b, up.lora_b, 2, True) if interleaved else (gate.lora_b, up.lora_b),
        w2_lora_a=(down.lora_a,),
        w2_lora_b=down.lora_b,
        token_lora_mapping=p.token_slot,
        adapter_enabled=torch.tensor([1, 0, 0]),
        expert_map=p.expert_map,
    )
    assert torch.equal(reference.layer(made), reference.layer(p))


def test_a_tensor_of_another_layout_is_named():
    p = build(Case(3, 64, 32, 4, 2))
    w13 = torch.cat([p.gate.weight, p.up.weight], 1)
    with pytest.raises(InputError, match=r"down \(4, 64, 32\); got"):
        from_vllm(p.x, w13, p.down.weight.mT, p.topk_weights, p.topk_ids)


def test_a_kernel_that_works_in_place_does_not_change_the_problem():
    x, w13, w2, ids = torch.ones(2, 8), torch.ones(1, 8, 8), torch.ones(1, 8, 4), torch.zeros(2, 1, dtype=torch.int32)
    p = from_vllm(x, w13, w2, torch.ones(2, 1), ids)
    assert judge(p, x.zero_()).status == "fail"
    with pytest.raises(InputError, match="topk_weights comes first"):
        from_vllm(x, w13, w2, ids, torch.ones(2, 1))
