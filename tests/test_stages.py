"""Targets that are one stage: right ones pass, wrong ones are caught and named, and they fuzz and shrink."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moecheck import Case, InputError, Precision, Stage, Supports, Verdict, build, load_target, reference
from moecheck.core.case import STAGES
from moecheck.core.pins import Pins
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.faults import in_block, in_masked
from moecheck.fuzz.shrinking import shrink
from moecheck.fuzz.strategies import cases
from moecheck.harness.loading import as_target
from moecheck.harness.operations import OPERATIONS
from moecheck.harness.run_case import run_case
from moecheck.runs.planning import plan


def eager_project(p):
    """Rounds the product, the sum with the bias, the routing weight and the weighted result."""
    experts = reference.local_ids(p.topk_ids, p.expert_map)
    v = p.v if p.v.ndim == 3 else p.v[:, None].expand(-1, experts.shape[1], -1)
    out, rule = v.new_empty(*experts.shape, sum(q.shape[1] for q in p.slices)), p.slices[0].input_quantization
    operand = rule(v.float()) if rule else v.float()
    for e in experts[experts >= 0].unique().tolist():
        products = [(operand[experts == e] @ q.dense(e).T).to(v.dtype) for q in p.slices]
        out[experts == e] = torch.cat(
            [y if q.bias is None else y + q.bias[e] for y, q in zip(products, p.slices, strict=True)], 1
        )
    return out if p.topk_weights is None else out * p.topk_weights[:, :, None].to(v.dtype)


def eager_lora(p):
    experts = reference.local_ids(p.topk_ids, p.expert_map)
    slots = reference.token_slots(p.token_slot, p.slot_enabled)[:, None].expand_as(experts)
    v = p.v if p.v.ndim == 3 else p.v[:, None].expand(-1, experts.shape[1], -1)
    out, used = v.new_zeros(*experts.shape, sum(b.shape[2] for b in p.lora_b)), (experts >= 0) & (slots >= 0)
    for s, e in set(zip(slots[used].tolist(), experts[used].tolist(), strict=True)):
        mine = (slots == s) & (experts == e)
        low = [(v[mine].float() @ a[s, e].float().T).to(v.dtype).float() for a in p.lora_a]
        out[mine] = torch.cat([y @ b[s, e].float().T for y, b in zip(low, p.lora_b, strict=True)], 1).to(v.dtype)
    return out if p.topk_weights is None else out * p.topk_weights[:, :, None].to(v.dtype)


def eager_combine(p):
    local = reference.local_ids(p.topk_ids, p.expert_map) >= 0
    terms = torch.where(local[:, :, None], p.outputs, 0) * p.topk_weights[:, :, None].to(p.outputs.dtype)
    return sum(terms.unbind(1))


EAGER = {
    "route": lambda p: tuple(t if t.dtype == torch.int32 else t.float() for t in reference.route(**vars(p))),
    "align": reference.align,
    "project": eager_project,
    "lora": eager_lora,
    "activate": lambda p: p.activation(p.gate, p.up),
    "combine": eager_combine,
    "block": lambda p: in_block.EagerBlock(p)(p),
    "masked": lambda p: in_masked.StepwiseMasked(p)(p),
}


def target(stage, function=None, **more):
    return FunctionTarget(function or EAGER[stage], Supports.everything(), stage=stage, **more)


@pytest.mark.parametrize("stage", ["route", "align", "lora", "activate", "combine"])
def test_our_kernels_pass_alone(stage, device, budget):
    ours = load_target(f"optimized-{stage}")
    standard = plan(Pins(), device.type, supports=ours.supports).cases
    if device.type == "cpu":  # whether the interpreter gets through a thin case depends on the machine
        standard = [case for case in standard if case.tokens < 2**14][::5]
    results = [run_case(case, ours, device, budget) for case in standard]
    assert [f"{each.case}: {each.reason}" for each in results if each.status != "pass"] == []


@pytest.mark.parametrize("stage", STAGES)
@settings(max_examples=15)
@given(data=st.data())
def test_a_right_stage_is_never_rejected(stage, data, device, budget):
    case = data.draw(cases(target(stage).supports))
    result = run_case(case, target(stage), device, budget)
    assert case.stage == stage
    assert result.status in ("pass", "inconclusive"), f"{result.reason}\n{case.to_json()}"


def truncated(values):
    return (values.float().view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


def one_slot_short(p):
    return reference.align(
        replace(p, token_slot=torch.where(p.token_slot == len(p.slot_enabled) - 1, -1, p.token_slot))
    )


WRONG = [
    ("route", lambda p: EAGER["route"](replace(p, bias=None)), {"router": "sigmoid"}, "router choice"),
    ("route", lambda p: EAGER["route"](replace(p, router=replace(p.router, renormalize=False))), {}, "router weights"),
    ("align", one_slot_short, {}, "padded count"),
    ("align", lambda p: reference.align(p)[:2], {}, "form"),
    (
        "project",
        lambda p: eager_project(replace(p, slices=tuple(replace(q, bias=None) for q in p.slices))),
        {},
        "bias missing",
    ),
    (
        "project",
        lambda p: eager_project(replace(p, topk_weights=p.topk_weights**2)),
        {"projection": "down"},
        "routing weight",
    ),
    ("project", lambda p: eager_project(replace(p, topk_ids=p.topk_ids.roll(1, 1))), {}, "rows permuted"),
    ("project", lambda p: eager_project(p).flatten(0, 1), {}, "form"),
    ("lora", lambda p: (1.01 * reference.adapter_terms(p)).bfloat16(), {}, "adapter scaled"),
    ("lora", lambda p: eager_lora(replace(p, token_slot=p.token_slot.clamp(min=0))), {}, "wrong adapter"),
    (
        "lora",
        lambda p: eager_lora(
            replace(p, lora_a=tuple(a[:, :, :16] for a in p.lora_a), lora_b=tuple(b[..., :16] for b in p.lora_b))
        ),
        {},
        "ranks missing",
    ),
    ("activate", lambda p: p.activation(p.up, p.gate), {}, "gate and up swapped"),
    ("activate", lambda p: replace(p.activation, limit=1e9)(p.gate, p.up), {"activation": "swiglu_oai"}, "activation"),
    ("combine", lambda p: truncated(reference.combine_local(p)), {}, "lower precision"),
    (
        "combine",
        lambda p: (p.outputs * p.topk_weights[:, :, None]).sum(1).bfloat16(),
        {"local_experts": (0, 1)},
        "not finite",
    ),
]


@pytest.mark.parametrize(("stage", "function", "changes", "cause"), WRONG, ids=[f"{w[0]}-{w[3]}" for w in WRONG])
def test_a_wrong_stage_is_caught_and_named(stage, function, changes, cause, device, budget):
    case = Case(24, 128, 64, 4, 2, bias=True, ranks=(32, 32)).at_stage(stage, **changes)
    rounds = Precision(rounds=()) if cause == "lower precision" else Precision()
    result = run_case(case, target(stage, function, precision=rounds), device, budget)
    assert (result.status, result.signature) == ("fail", cause), result.reason


def test_a_stage_shrinks_like_a_layer(device, budget):
    wrong = target("align", one_slot_short)
    case = Case(300, 1, 1, 33, 4, ranks=(1,) * 6, routing="skewed", stage="align", block_size=64)
    small = shrink(run_case(case, wrong, device, budget), lambda each: run_case(each, wrong, device, budget), 60).case
    assert (small.tokens, small.experts, small.slots, small.block_size, small.routing) == (1, 1, 1, 16, "uniform")


def test_a_users_own_stage(device, budget):
    def judge(inputs, output, _):
        return Verdict("pass") if torch.equal(output, inputs[0].flatten().bincount()) else Verdict("fail", "miscounted")

    def count(inputs):
        return inputs[0].flatten().bincount().clamp(max=9)

    count.stage = Stage("count", lambda case, device: (build(case, device).topk_ids,), judge)
    own = as_target(count)
    results = [run_case(case, own, device, budget) for case in plan(Pins(), "cpu", supports=own.supports).cases[:3]]
    assert [each.status for each in results] == ["pass", "pass", "fail"]
    assert shrink(results[2], lambda case: run_case(case, own, device, budget), 60).case.tokens == 10


def test_a_case_of_another_stage_is_no_pass(device, budget):
    result = run_case(Case(4, 32, 32, 2, 1), target("align"), device, budget)
    assert (result.status, result.reason) == (
        "skip",
        "the case is for the whole layer, and the target is the align stage",
    )


def test_what_a_stage_does_not_read_is_refused():
    with pytest.raises(InputError, match="bias has no meaning for the align stage"):
        Case(4, 1, 1, 2, 1, bias=True, stage="align")
    with pytest.raises(InputError, match="the route stage does not have"):
        plan(Pins(fields={"hidden": 64}), "cpu", supports=target("route").supports)
    with pytest.raises(InputError, match="must be a Stage, or one of route"):
        FunctionTarget(print, stage="sort")
    assert set(OPERATIONS) == {"layer", *STAGES}
