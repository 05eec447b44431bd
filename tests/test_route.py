import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moecheck import (
    PRESETS,
    Case,
    InputError,
    Precision,
    RouteProblem,
    Router,
    Supports,
    judge_routing,
    optimized,
    reference,
)
from moecheck.core import router as kinds
from moecheck.core.pins import Pins
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.faults.in_block import route_in
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import numbered_case
from moecheck.harness.run_case import run_case
from moecheck.inputs.stage_inputs import route_problem
from moecheck.runs.planning import plan
from tests.cards import compiling_for
from tests.test_compile import assert_all_fit

ROUTERS = {name: (preset.router, preset.experts) for name, preset in PRESETS.items()}
ROUTERS |= {
    "odd": (Router(3, "sigmoid", False, groups=3, top_groups=2), 15),
    "all": (Router(5), 5),
    "many": (Router(6), 1024),
}
GROUPED = PRESETS["deepseek-v3"].router


def scores(router, E, T, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(E)
    logits = (2 * torch.randn(T, E, generator=generator)).to(device, dtype)
    return logits, (0.1 * torch.randn(E, generator=generator)).to(device) if router.score != "softmax" else None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ROUTERS)
def test_the_router_is_right(name, dtype, device):
    router, E = ROUTERS[name]
    logits, bias = scores(router, E, 131, dtype, device)
    logits[0], logits[1], logits[2, : E // 2], logits[3] = 0, torch.nan, -torch.inf, -torch.inf
    logits[4] *= 8
    assert (verdict := judge_routing(router, logits, *optimized.route(router, logits, bias), bias)), verdict


def test_no_tokens(device):
    assert [part.shape for part in optimized.route(Router(2), torch.empty(0, 8, device=device))] == [(0, 2)] * 2


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3"])
def test_near_ties_are_accepted_only_from_a_router_that_rounds(name):
    router, E = ROUTERS[name]
    logits, bias = scores(router, E, 2000)
    ids, weights = reference.route(router, logits.bfloat16(), bias)
    assert (ids.sort().values != reference.route(router, logits, bias)[0].sort().values).any()
    assert judge_routing(router, logits, ids, weights.bfloat16(), bias, torch.bfloat16)
    assert judge_routing(router, logits, ids, weights, bias).test == "choice"


@pytest.mark.parametrize(
    ("mistake", "test"),
    [
        ({"groups": 1, "top_groups": 1}, "choice"),
        ({"top_groups": 3}, "choice"),
        ({"top_groups": 5}, "choice"),
        ({"scale": 2.501}, "weights"),
        ({"renormalize": False}, "weights"),
        ({"top_k": 7}, "shape"),
    ],
)
def test_a_wrong_router_is_rejected(mistake, test):
    logits, bias = scores(GROUPED, 256, 50)
    assert judge_routing(GROUPED, logits, *reference.route(GROUPED, logits, bias), bias)
    verdict = judge_routing(GROUPED, logits, *reference.route(replace(GROUPED, **mistake), logits, bias), bias)
    assert (verdict.status, verdict.test) == ("fail", test)


def test_a_forgotten_bias_and_a_repeated_expert_are_rejected():
    logits, bias = scores(GROUPED, 256, 50)
    assert judge_routing(GROUPED, logits, *reference.route(GROUPED, logits), bias).test == "choice"
    ids, weights = reference.route(GROUPED, logits, bias)
    logits[7], ids[7] = torch.nan, 0
    assert judge_routing(GROUPED, logits, ids, weights, bias).tokens == (7,)


def test_an_impossible_router_is_refused():
    with pytest.raises(InputError, match="top_k = 9 cannot be met"):
        optimized.route(Router(9), torch.zeros(1, 8))


def routing(name, tokens=50, **changes):
    return Case(tokens, 1, 1, 32, 4, "float32", stage="route", router=name, **changes)


def eager_router(p):
    return route_in(p.logits.dtype, p)


@pytest.mark.parametrize("name", kinds.ROUTERS)
def test_every_kind_passes_in_triton_and_in_eager_steps(name, device):
    ours = FunctionTarget(lambda p: optimized.route(**vars(p)), Supports.everything(), Precision(()), stage="route")
    assert (result := run_case(routing(name, relations=True), ours, device)).status == "pass", result.reason
    eager = FunctionTarget(eager_router, Supports.everything(), stage="route")
    for dtype, values in itertools.product(("bfloat16", "float16", "float32"), ("unit", "heavy_tails")):
        case = Case(200, 1, 1, 4, 2, dtype, values=values, stage="route", router=name)
        assert (result := run_case(case, eager, device)).status == "pass", f"{case}: {result.reason}"


@pytest.mark.parametrize(
    ("name", "of_router", "of_problem", "test"),
    [
        ("softmax-scaled", {}, {"expert_scales": None}, "weights"),
        ("sigmoid-raw", {"renormalize": True}, {}, "weights"),
        ("sigmoid-unbiased", {"score": "softmax"}, {}, "weights"),
        ("sigmoid-eps", {"eps": 0}, {}, "weights"),
        ("sigmoid-eps", {"eps": 1e-4}, {}, "weights"),
        ("sqrt-softplus", {"score": "sigmoid"}, {}, "choice"),
        ("sqrt-softplus", {"scale": 1.5002}, {}, "weights"),
        ("hash", {"eps": 0}, {}, "weights"),
        ("hash", {}, {"expert_table": None, "token_ids": None}, "choice"),
    ],
)
def test_a_router_that_leaves_out_a_part_is_rejected(name, of_router, of_problem, test):
    p = route_problem(routing(name), torch.device("cpu"))
    ids, weights = eager_router(replace(p, router=replace(p.router, **of_router), **of_problem))
    assert judge_routing(**vars(p), topk_ids=ids, topk_weights=weights).test == test


def test_scores_that_underflow_without_an_eps_leave_no_weights_to_judge():
    p = RouteProblem(Router(2, "sigmoid"), torch.full((1, 4), -200.0))
    assert judge_routing(p.router, p.logits, *eager_router(p)).status == "inconclusive"


@pytest.mark.parametrize(
    ("second", "dtype", "is_allowed"),
    [(-200, torch.float32, True), (-80, torch.float32, False), (-20, torch.float16, True), (-14, torch.float16, False)],
)
def test_softmax_scores_that_underflow_may_be_ranked_in_any_order(second, dtype, is_allowed):
    logits = torch.tensor([[0.0, second, -300, -400]])
    verdict = judge_routing(Router(2), logits, torch.tensor([[0, 2]]), torch.tensor([[1.0, 0.0]]), dtype=dtype)
    assert (verdict.status, verdict.test) == (("pass", "") if is_allowed else ("fail", "choice"))


def test_the_router_that_ranks_its_softmax_passes_every_case(device):
    def textbook(p):
        weights, ids = p.logits.float().softmax(1).topk(p.router.top_k)
        return ids, weights / weights.sum(1, keepdim=True)

    target = FunctionTarget(textbook, Supports(routers=("softmax",)), stage="route")
    cases = [case for case in plan(Pins(), device.type, supports=target.supports).cases if case.router == "softmax"]
    assert any(case.values == "loud_token" for case in cases)
    results = [run_case(case, target, device) for case in cases]
    assert not [result for result in results if result.is_failure]
    assert any(result.status == "pass" and result.case.values == "loud_token" for result in results)


def test_a_target_gets_only_the_routers_that_it_lists():
    for supports in (Supports(stage="route"), Supports(stage="route", routers=("hash", "sqrt-softplus"))):
        planned = [case for case in plan(Pins(), "cpu", supports=supports).cases if not supports.refusal(case)]
        drawn = [numbered_case(Space(supports), "small", 0, n) for n in range(30)]
        assert {case.router for case in planned} == {case.router for case in drawn} == set(supports.routers)
        assert {0, 1, 1031} <= {case.tokens for case in planned}
    assert Supports().routers == ("softmax", "softmax-raw", "sigmoid", "sigmoid-grouped")


def test_a_malformed_table_is_refused():
    table, logits = torch.tensor([[0, 1]]), torch.zeros(1, 4)
    with pytest.raises(InputError, match="go together"):
        reference.route(Router(2), logits, expert_table=table)
    with pytest.raises(InputError, match="token_ids holds a value outside 0 to 0"):
        reference.route(Router(2), logits, expert_table=table, token_ids=torch.tensor([1]))


@pytest.mark.parametrize("name", ["sigmoid-unbiased", "softmax-scaled", "sqrt-softplus", "hash"])
def test_the_further_routers_compile(name):
    with compiling_for("sm_90") as kernels:
        optimized.route(**vars(route_problem(routing(name), torch.device("cpu"))))
    assert_all_fit(kernels, "sm_90")


@pytest.mark.parametrize(
    ("name", "family", "kind", "settings"),
    [
        ("sqrt-softplus", "deepseek_v4", "DeepseekV4TopKRouter", {}),
        ("hash", "deepseek_v4", "DeepseekV4HashRouter", {}),
        ("sigmoid-raw", "deepseek_v3", "DeepseekV3TopkRouter", {"norm_topk_prob": False, "routed_scaling_factor": 2.5}),
        ("sigmoid-eps", "deepseek_v3", "DeepseekV3TopkRouter", {"routed_scaling_factor": 1}),
        ("sigmoid-unbiased", "cohere2_moe", "Cohere2MoeTopKRouter", {}),
        ("sigmoid-unbiased-raw", "llama4", "Llama4Router", {}),
        ("softmax-scaled", "gemma4", "Gemma4TextRouter", {}),
    ],
)
def test_the_reference_equals_the_routers_of_transformers(name, family, kind, settings):
    """Their projection to logits is made the identity. Some score in float32 whatever they are given."""
    p = route_problem(routing(name), torch.device("cpu"))
    config = dict.fromkeys(("hidden_size", "num_local_experts", "num_experts"), 32)
    config |= {"num_experts_per_tok": 4, "top_k_experts": 4, "vocab_size": 251, "n_group": 1, "topk_group": 1}
    config |= {"scoring_func": "sqrtsoftplus", "expert_selection_fn": "sigmoid", "norm_topk_prob": True}
    config |= {"routed_scaling_factor": 1.5, "rms_norm_eps": 1e-6} | settings
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    theirs = getattr(module, kind)(SimpleNamespace(**config)).double().requires_grad_(False)
    getattr(theirs, "proj", theirs).weight.copy_(torch.eye(32))
    tensors = {"e_score_correction_bias": p.bias, "per_expert_scale": p.expert_scales, "tid2eid": p.expert_table}
    for field, tensor in tensors.items():
        if tensor is not None:
            getattr(theirs, field).copy_(tensor)
    if family == "gemma4":
        theirs.norm, theirs.scalar_root_size = torch.nn.Identity(), 1

    returned = theirs(p.logits.double(), *[p.token_ids] * (name == "hash"))
    dense = returned[0].float()
    if family != "llama4":
        dense = torch.zeros_like(p.logits).scatter(1, returned[2], returned[1].float())
    ids, weights = reference.route(**vars(p))
    torch.testing.assert_close(
        dense, torch.zeros_like(dense).scatter(1, ids.long(), weights.float()), rtol=2e-6, atol=1e-7
    )
