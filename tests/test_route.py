from dataclasses import replace

import pytest
import torch

from moecheck import PRESETS, InputError, Router, judge_routing, optimized, reference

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
    return logits, (0.1 * torch.randn(E, generator=generator)).to(device) if router.score == "sigmoid" else None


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
