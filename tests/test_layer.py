"""What the optimized layer promises an engine, beyond the right values."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, Projection, Unsupported, build, judge, optimized
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.optimized import AlignOptions, MoELayer
from moecheck.system.graphs import capture, waits_for_device

CASE = Case(37, 160, 96, 5, 2, weight_format="mxfp4", activation="swiglu_oai", bias=True, ranks=(16, 5, 9))
PRECISION = optimized.TARGET.precision


def with_adapters_of(p, other):
    changed = {
        name: replace(q, lora_a=other.projections[name].lora_a, lora_b=other.projections[name].lora_b)
        for name, q in p.projections.items()
    }
    return replace(p, shared_a=other.shared_a, **changed)


def test_every_call_gives_the_same_bits(device):
    p = build(replace(CASE, tokens=900 if device.type == "cuda" else 37), device)
    layer = MoELayer(p)
    first = layer(p)
    assert all(torch.equal(layer(p), first) for _ in range(50 if device.type == "cuda" else 1))


def test_smaller_adapters_replace_larger_ones_and_larger_ones_are_refused(device):
    p = build(CASE, device)
    layer = MoELayer(p)
    smaller = build(replace(CASE, ranks=(2, 3)), device)
    smaller = replace(smaller, up=smaller.up.without_adapters())
    layer.set_adapters(smaller)
    assert judge(smaller, layer(smaller), PRECISION)
    with pytest.raises(InputError, match="room for 3 slots of rank 16"):
        layer.set_adapters(build(replace(CASE, ranks=(17,)), device))


def test_room_can_be_reserved_before_any_adapter_is_loaded(device):
    p = build(CASE, device)
    layer = MoELayer(p.without_adapters(), slots=8, rank=16)
    assert judge(p.without_adapters(), layer(p.without_adapters()), PRECISION)
    layer.set_adapters(p)
    assert judge(p, layer(p), PRECISION)


@pytest.mark.parametrize("shared_a", [False, True])
def test_slots_are_set_one_at_a_time_and_the_output_can_be_given(shared_a, device):
    p, other = build(replace(CASE, tokens=9, shared_a=True), device), build(replace(CASE, shared_a=shared_a), device)
    layer = MoELayer(p)

    def of_slot_1(name, q):
        return replace(q, lora_a=q.lora_a[1:2], lora_b=q.lora_b[1:2])

    def with_slot_1(name, q):
        a, b, new = q.lora_a.clone(), q.lora_b.clone(), other.projections[name]
        a[1], b[1] = new.lora_a[1], -new.lora_b[1]
        return replace(q, lora_a=a, lora_b=b)

    changed = replace(p.with_projections(with_slot_1), shared_a=shared_a)
    factors = {name: of_slot_1(name, q) for name, q in changed.projections.items()}
    alone = replace(changed, **factors, slot_enabled=p.slot_enabled[:1])
    layer.set_slot(1, alone)
    out = torch.empty_like(p.x)
    assert layer(changed, out=out) is out
    assert judge(changed, out, PRECISION)
    assert not judge(p, out, PRECISION)
    with pytest.raises(InputError, match="one of 3 slots; got 1 for slot 3"):
        layer.set_slot(3, alone)
    with pytest.raises(InputError, match="out must be contiguous"):
        layer(p, out=out.float())


def test_int64_strided_and_absent_indices(device):
    p = build(replace(CASE, local_experts=(4, 0, 2)), device)
    ids = p.topk_ids.long().repeat_interleave(2, dim=1)[:, ::2]
    ids[::3, 0] = -1
    p = replace(p, x=p.x.T.contiguous().T, topk_ids=ids, token_slot=p.token_slot.long(), expert_map=p.expert_map.long())
    assert judge(p, optimized.layer(p), PRECISION)


def test_a_disabled_slot_is_never_read(device):
    p = build(replace(CASE, disabled=(1,)), device)
    clean = optimized.layer(p)
    for q in p.projections.values():
        q.lora_a[1], q.lora_b[1] = torch.nan, torch.nan
    assert torch.equal(optimized.layer(p), clean)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mxfp4_scales_far_apart_zero_blocks_and_nan(dtype, device):
    p = build(replace(CASE, dtype=dtype, ranks=()), device)
    p.gate.scales[:, :, 1] -= 20
    p.x[:, 32:64] *= 4096
    p.up.weight[:, :, :16], p.up.scales[:, :, 0] = 0x88, 250
    assert judge(p, optimized.layer(p), PRECISION)
    p.down.scales[:, 7, 2] = 255
    assert optimized.layer(p).isnan().all(0).nonzero().flatten().tolist() == [7]


def test_limits_are_refused_with_their_cause(device):
    p = build(replace(CASE, dtype="float16"), device)
    p.gate.scales[0, 0, 0] -= 40
    with pytest.raises(Unsupported, match=r"differ by more than 2\^24"):
        MoELayer(p)
    with pytest.raises(Unsupported, match="dtype of x"):
        MoELayer(replace(p, gate=Projection(p.gate.dense(slice(None)))))
    with pytest.raises(InputError, match="was prepared for"):
        MoELayer(build(CASE, device))(p)


def test_what_the_kernels_would_misread_is_refused(device):
    plain = replace(CASE, weight_format="plain", shared_intermediate=64)
    p = build(plain, device)
    with pytest.raises(Unsupported, match="dtype of x"):
        MoELayer(replace(p, down=replace(p.down, weight=p.down.weight.half())))
    layer = MoELayer(p)
    with pytest.raises(InputError, match="was prepared for"):
        layer(build(replace(plain, shared_intermediate=32), device))
    with pytest.raises(InputError, match="topk_weights must be on"):
        layer(replace(p, topk_weights=p.topk_weights.to("meta")))
    assert layer.intermediates(p.select(slice(0)))["hidden"].shape == (0, 2, 96)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_new_thread_can_make_the_call(kernels):
    p = build(CASE, "cuda")
    layer = MoELayer(p, kernels=kernels)
    first, _ = layer(p).cpu(), layer(p)
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(layer, p).result().cpu(), first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [None, AlignOptions(), AlignOptions(two_streams=True), AlignOptions("global")], ids=str
)
def test_a_graph_sees_new_tokens_and_new_adapters(options):
    p, other = build(replace(CASE, shared_a=True), "cuda"), build(replace(CASE, seed=1, disabled=(0,)), "cuda")
    layer = MoELayer(p, align_options=options)
    outputs = [layer(p)]
    assert not waits_for_device(lambda: (layer(p), layer.set_adapters(p)))
    graph = capture(lambda: outputs.append(layer(p)))
    graph.replay()
    assert torch.equal(*outputs)
    for name in ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled"):
        getattr(p, name).copy_(getattr(other, name))
    layer.set_adapters(with_adapters_of(p, other))
    graph.replay()
    assert judge(with_adapters_of(p, other), outputs[1], PRECISION)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements(budget):
    case = Case(2**17 + 64, 4096, 32, 4, 4, ranks=(16,), assignment="single")  # the down output has T·k·H > 2³¹
    with budget.reserve(12 * 2**30):
        p = build(case, "cuda")
        last = slice(-100, None)
        verdict = judge(p.select(last), optimized.layer(p)[last], PRECISION)
        del p
    assert verdict


@pytest.mark.gpu
def test_mxfp4_is_never_dequantized_and_the_estimate_holds(budget):
    case = Case(16, 2880, 2880, 32, 4, weight_format="mxfp4")
    with budget.reserve(peak_bytes(case, "cuda")):
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        p = build(case, "cuda")
        built = torch.cuda.memory_allocated()
        layer = MoELayer(p)
        assert torch.cuda.memory_allocated() - built < 1.05 * (built - start)
        assert judge(p, layer(p), PRECISION)
        assert torch.cuda.max_memory_allocated() - start < peak_bytes(case, "cuda")
