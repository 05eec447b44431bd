"""The block and the masked layout: right kernels pass whatever they do with ties and padding, wrong ones are named."""

import itertools
from dataclasses import replace

import pytest
import torch

import moecheck
from moecheck import BlockProblem, Case, InputError, MaskedProblem, Precision, RouteProblem, Router, Supports, reference
from moecheck.core import chunks
from moecheck.core.pins import Pins
from moecheck.core.router import ROUTERS
from moecheck.fuzz.faults import in_block, in_masked
from moecheck.fuzz.faults.full_model import Full
from moecheck.fuzz.shrinking import shrink
from moecheck.harness.run_case import run_case
from moecheck.inputs.stage_inputs import block_problem, masked_problem
from moecheck.oracle.choices import allowed_choices
from moecheck.oracle.routing_slack import RoutingSlack
from moecheck.runs.planning import plan

CPU = torch.device("cpu")
BLOCK = Case(12, 64, 32, 8, 2, ranks=(4,), shared_intermediate=32, shared_gate=True, stage="block", router="sigmoid")
MASKED = Case(9, 64, 32, 4, 2, ranks=(4,), stage="masked")


def output_of(p):
    return in_block.Block(p)(p)


def with_routing(p, **changes):
    return replace(p, routing=replace(p.routing, **changes))


def with_router(p, **changes):
    return with_routing(p, router=replace(p.routing.router, **changes))


def output_for(p, ids):
    scores = reference.routing.scores(p.routing.router, p.routing.logits).gather(1, ids)
    layer = p.routed(ids, reference.routing.weights(p.routing.router, scores, ids, None).float())
    return Full(layer)(layer)


@pytest.mark.parametrize("router", ROUTERS)
def test_a_block_that_rounds_every_step_passes(router):
    result = run_case(replace(BLOCK, router=router, experts=32, top_k=4), in_block.EAGER_BLOCK, CPU)
    assert result.status == "pass", result.reason


def test_a_weight_on_a_quantized_input_may_flip_codes():
    case = Case(24, 64, 32, 8, 2, "float16", seed=58, stage="block", router="sqrt-softplus", weight_on_input=True)
    p = block_problem(replace(case, input_quantization="mxfp4-ceil"), CPU)
    assert moecheck.judge_block(p, in_block.EagerBlock(p)(p))
    assert moecheck.judge_block(p, output_of(with_router(p, scale=1.02))).status == "fail"


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("optimized-block", replace(BLOCK, weight_format="mxfp4", local_experts=(0, 5, 2), strided_x=True)),
        ("optimized-block", Case(3, 32, 32, 4, 1, stage="block", router="hash", weight_on_input=True, calls=(0,))),
        ("optimized-masked", replace(MASKED, weight_format="fp8-block", fp8_activations=True, calls=(2,))),
    ],
)
def test_our_kernels_pass(name, case, device, budget):
    result = run_case(case, moecheck.load_target(name), device, budget)
    assert result.status == "pass", result.reason


def test_the_reference_passes_and_equals_a_block_of_transformers():
    modeling = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    config = modeling.Qwen3NextConfig(**sizes, num_experts=8, num_experts_per_tok=2, experts_implementation="eager")
    theirs = modeling.Qwen3NextSparseMoeBlock(config).double().requires_grad_(False)
    p = block_problem(replace(BLOCK, ranks=(), router="softmax", dtype="float32"), CPU)
    theirs.gate.weight.copy_(p.up.weight[:, 0])
    theirs.experts.gate_up_proj.copy_(torch.cat([p.gate.weight, p.up.weight], 1))
    theirs.experts.down_proj.copy_(p.down.weight)
    theirs.shared_expert_gate.weight.copy_(p.shared_gate)
    for name, q in p.shared.projections.items():
        getattr(theirs.shared_expert, f"{name}_proj").weight.copy_(q.weight[0])
    p = with_routing(p, logits=p.x.double() @ theirs.gate.weight.T)
    torch.testing.assert_close(theirs(p.x.double()[None])[0], reference.block(p), rtol=0, atol=1e-6)  # float32 softmax
    assert moecheck.judge_block(p, reference.block(p).float())


@pytest.mark.parametrize("router", [Router(3), Router(3, "sigmoid"), Router(2, "sigmoid", groups=4, top_groups=2)])
def test_the_listed_choices_are_those_that_the_router_check_accepts(router):
    logits = torch.randn(60, 8, generator=torch.Generator().manual_seed(0)) / 16
    slack = RoutingSlack(RouteProblem(router, logits), torch.bfloat16)
    sets = torch.tensor(list(itertools.combinations(range(8), router.top_k)))
    tokens, ids = torch.arange(60).repeat_interleave(len(sets)), sets.repeat(60, 1)
    accepted = torch.cat([tokens[:, None], ids], 1)[slack.allows(tokens, ids)]
    choices = allowed_choices(slack, slack.has_answer)
    is_listed = torch.isin(accepted[:, 0], choices.tokens)
    assert torch.equal(accepted[is_listed], torch.cat([choices.tokens[:, None], choices.ids], 1))
    assert accepted[~is_listed, 0].diff().all()  # the others have one set each
    assert len(choices.tokens) > 30


def test_either_side_of_a_tie_passes_and_the_next_expert_does_not():
    p = block_problem(Case(3, 64, 32, 4, 2, stage="block"), CPU)
    p = with_routing(p, logits=torch.tensor([3, 1, 1, 0.875]).bfloat16().expand(3, -1))
    assert moecheck.judge_block(p, output_for(p, torch.tensor([[0, 1], [2, 0], [0, 2]])))
    assert moecheck.judge_block(p, output_for(p, torch.tensor([[0, 1], [0, 3], [1, 2]]))).tokens == (1, 2)


def test_a_token_with_too_many_choices_is_searched_and_never_passed_unseen():
    p = block_problem(Case(4, 128, 32, 32, 4, stage="block"), CPU)
    p.routing.logits[2] = 0
    ids = reference.route(p.routing.router, p.routing.logits)[0].long()
    ids[2] = torch.tensor([5, 11, 17, 30])
    output = output_for(p, ids)
    assert moecheck.judge_block(p, output)
    for token, factor, status in ((2, 1.2, "inconclusive"), (0, 1.2, "fail"), (2, torch.nan, "fail")):
        assert (
            moecheck.judge_block(p, output.index_copy(0, torch.tensor([token]), factor * output[token, None])).status
            == status
        )


def with_scores_that_underflow(**fields):
    """And the output of a kernel that takes the third expert beside the first."""
    p = block_problem(Case(6, 64, 32, 4, 2, stage="block", router="softmax", **fields), CPU)
    p = with_routing(p, logits=torch.tensor([0.0, -200, -300, -400]).expand(6, -1))
    p.up.weight[2] *= 3
    return p, output_for(p, torch.tensor([0, 2]).expand(6, -1))


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_any_expert_whose_score_underflows_may_be_taken(weight_on_input):
    p, output = with_scores_that_underflow(weight_on_input=weight_on_input, bias=True)
    assert moecheck.judge_block(p, output).status == "pass"
    assert moecheck.judge_block(p, 1.1 * output).status == "fail"


def test_an_expert_that_the_output_does_not_show_may_have_set_the_scale_of_the_batch():
    verdict = moecheck.judge_block(*with_scores_that_underflow(dtype="float32", input_quantization="fp8-tensor"))
    assert verdict.status == "inconclusive"
    assert "may have set the scale" in verdict.reason


def test_a_tie_between_experts_of_other_ranks_excuses_nothing():
    case = Case(6, 64, 32, 4, 2, stage="block", router="softmax", input_quantization="fp8-tensor", local_experts=(0, 1))
    p = with_routing(block_problem(case, CPU), logits=torch.tensor([2.0, 0, 1, 1]).expand(6, -1))
    assert moecheck.judge_block(p, output_of(p)).status == "pass"
    assert moecheck.judge_block(p, 2 * output_of(p)).status == "fail"


def test_scores_that_underflow_excuse_nothing_where_their_experts_leave_no_trace():
    p = block_problem(Case(4, 64, 32, 32, 4, stage="block", router="softmax", weight_on_input=True), CPU)
    p = with_routing(p, logits=-200 * torch.arange(32.0).expand(4, -1))
    assert moecheck.judge_block(p, 2 * output_of(p)).status == "fail"


def test_a_token_without_a_right_routing_is_no_pass():
    p = block_problem(BLOCK, CPU)
    output = output_of(p)
    p.routing.logits[3] = torch.nan
    assert "tokens 3 " in (verdict := moecheck.judge_block(p, output)).reason
    assert verdict.status == "inconclusive"
    assert moecheck.judge_block(p, -output).status == "fail"


def test_weights_may_err_only_as_far_as_the_contract_lets_a_router():
    p = block_problem(Case(24, 128, 32, 8, 2, stage="block", router="sigmoid"), CPU)
    in_float32 = Precision({*Precision().rounds} - {"routing_weight"})
    assert moecheck.judge_block(p, output_of(p), in_float32)
    assert moecheck.judge_block(p, output_of(with_router(p, scale=2.5 * 1.01)), in_float32).status == "fail"
    assert moecheck.judge_block(p, output_of(with_router(p, scale=2.5 * 1.01)))
    assert moecheck.judge_block(p, output_of(with_router(p, scale=2.5 * 1.04))).status == "fail"


@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        (lambda p: output_of(with_router(p, scale=1)), "routed scale", "factor of 2.5 is missing"),
        (lambda p: output_of(with_router(p, scale=1)) * 2.5, "routed scale", "the shared expert too"),
        (lambda p: output_of(replace(p, shared_gate=None)), "shared gate", "not gated"),
        (lambda p: output_of(with_router(p, renormalize=False)), "router", "not renormalised"),
        (lambda p: output_of(with_routing(p, bias=None)), "router", "without the selection bias"),
        (lambda p: in_block.WrongKindOfRouting(p)(p), "router", "scores by softmax, and not by sigmoid"),
        (lambda p: output_of(replace(p, down=p.down.without_adapters())), "down adapter missing", "down adapter"),
    ],
)
def test_a_wrong_block_is_named(mistake, cause, words):
    p = block_problem(BLOCK, CPU)
    verdict = moecheck.judge_block(p, mistake(p))
    assert (verdict.status, verdict.cause) == ("fail", cause), verdict.reason
    assert words in verdict.reason


def test_a_large_block_is_sampled(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_OUTPUTS", 1)
    p = block_problem(Case(900, 16, 16, 4, 2, stage="block", padded_tokens=True), CPU)
    output = output_of(p)
    assert (verdict := moecheck.judge_block(p, output))
    assert verdict.sampled < 600
    output[301] = torch.nan
    assert moecheck.judge_block(p, output).tokens == (301,)


def test_padding_is_poisoned_and_only_valid_rows_are_judged():
    p = masked_problem(MASKED, CPU)
    assert int(p.expert_num_tokens.sum()) == 18
    assert torch.equal(p.x.isnan().all(2), p.padding)
    output = reference.masked_experts(p).bfloat16().masked_fill(p.padding[:, :, None], torch.nan)
    assert moecheck.judge_masked(p, output)
    output[2, 1] = output[1, 1]
    assert "Those tokens are x[2, 1]." in moecheck.judge_masked(p, output).reason
    assert moecheck.judge_masked(p, output.flatten(0, 1)).cause == "form"


@pytest.mark.parametrize(
    ("fault", "twin", "cause"),
    [
        (in_block.ROUTED_SCALE_NOT_PASSED, in_block.BLOCK, "routed scale"),
        (in_block.WRONG_KIND_OF_ROUTING, in_block.BLOCK, "router"),
        (in_masked.RESULTS_IN_ANOTHER_EXPERT, in_masked.MASKED, "not finite"),
        (in_masked.STALE_UNUSED_SLOTS, in_masked.MASKED, "stale state"),
    ],
)
def test_the_cases_of_check_catch_a_planted_fault_and_pass_its_twin(fault, twin, cause):
    cases = plan(Pins(), "cpu", supports=Supports(stage=fault.supports.stage)).cases
    small = (case for case in cases if case.tokens <= 40 and case.hidden <= 64)
    small = sorted(small, key=lambda case: not case.calls)
    failure = next(result for result in (run_case(case, fault, CPU) for case in small) if result.is_failure)
    assert failure.signature == cause, failure.reason
    assert run_case(failure.case, twin, CPU).status == "pass"


def test_a_block_shrinks():
    def run(case):
        return run_case(case, in_block.ROUTED_SCALE_NOT_PASSED, CPU, detail="status")

    assert shrink(run(BLOCK), run, 60).case == Case(1, 32, 32, 1, 1, stage="block", router="sigmoid")


def test_malformed_problems_are_refused():
    p, slabs = block_problem(BLOCK, CPU), masked_problem(MASKED, CPU)
    with pytest.raises(InputError, match=r"logits must be \[12, 8\]"):
        with_routing(p, logits=p.routing.logits[:5])
    with pytest.raises(InputError, match="shared_gate needs a shared expert"):
        BlockProblem.of(replace(p.unrouted(), shared=None), p.routing, p.shared_gate)
    with pytest.raises(InputError, match="expert_num_tokens holds a value outside 0 to 9"):
        moecheck.judge_masked(replace(slabs, expert_num_tokens=slabs.expert_num_tokens + 9), slabs.x)
    with pytest.raises(InputError, match="max_tokens is 1, and an expert has"):
        MaskedProblem.of(slabs.as_layer(), 1)
