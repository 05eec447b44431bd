"""The router: each program keeps its tokens' logits in registers and takes the best expert k times."""

import triton
import triton.language as tl

# Every real merit is raised to at least this, so that −∞ is free to mean "taken or not competing".
_LOWEST = tl.constexpr(-3.4e38)
_OUT = tl.constexpr(float("-inf"))


@triton.jit
def _best(merit: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value and its first index, as columns."""
    top = tl.max(merit, 1)[:, None]
    return top, tl.min(tl.where(merit == top, index, 2**30), 1)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """1 + e loses the digits of a small e. Below 2⁻⁶, three terms of the logarithm's series are good to 2⁻²⁰."""
    e = tl.exp(-tl.abs(x))
    return tl.where(x > 0, x, 0.0) + tl.where(e < 0.015625, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def _keep_best_groups(
    merit: tl.tensor, experts: tl.tensor, E: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    group = experts // (E // GROUPS)
    group_merit = tl.full(merit.shape, _OUT, tl.float32)  # each expert carries its group's
    for g in range(GROUPS):
        members = tl.where(group == g, merit, _OUT)
        first, at = _best(members, experts)
        second = tl.max(tl.where(experts == at, _OUT, members), 1)[:, None]
        group_merit = tl.where(group == g, tl.maximum(first + second, _LOWEST), group_merit)
    kept = tl.full(merit.shape, _OUT, tl.float32)
    for _ in range(TOP_GROUPS):
        chosen = group == _best(group_merit, group)[1]
        kept = tl.where(chosen, merit, kept)
        group_merit = tl.where(chosen, _OUT, group_merit)
    return kept


@triton.jit(do_not_specialize=["T"])
def route_kernel(
    logits: tl.tensor,  # [T, E]
    bias: tl.tensor,  # [E] or None
    expert_scales: tl.tensor,  # [E] or None
    expert_table: tl.tensor,  # [vocabulary, k] or None
    token_ids: tl.tensor,  # [T] or None
    topk_ids: tl.tensor,  # [T, k]
    topk_weights: tl.tensor,  # [T, k]
    T: tl.tensor,
    E: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    k: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    logit = tl.load(logits + tokens * E + experts, (tokens < T) & (experts < E), _OUT).to(tl.float32)
    if SCORE == "softmax":
        score = tl.exp(logit - tl.max(logit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    elif SCORE == "sigmoid":
        score = tl.sigmoid(logit)
    else:
        score = tl.sqrt(_softplus(logit))
    if bias is not None:
        merit = score + tl.load(bias + experts, experts < E, 0.0).to(tl.float32)
    elif GROUPS > 1:
        merit = score
    else:  # logits keep apart what a saturated score would not
        merit = logit
    # NaN fails the comparison and ranks last, so a NaN row still gets distinct experts.
    merit = tl.where(experts < E, tl.where(merit > _LOWEST, merit, _LOWEST), _OUT)
    if GROUPS > 1:
        merit = _keep_best_groups(merit, experts, E, GROUPS, TOP_GROUPS)

    choices = tl.arange(0, CHOICES)[None, :]
    ids = tl.zeros((TOKENS, CHOICES), tl.int32)
    weights = tl.zeros((TOKENS, CHOICES), tl.float32)
    if expert_table is not None:
        row = tl.load(token_ids + tokens, tokens < T, -1).to(tl.int64)
    for choice in range(k):
        if expert_table is not None:
            at = tl.load(expert_table + row * k + choice, (row >= 0) & (row < vocabulary), -1).to(tl.int32)
        else:
            at = _best(merit, experts)[1]
        ids = tl.where(choices == choice, at, ids)
        weights = tl.where(choices == choice, tl.sum(tl.where(experts == at, score, 0.0), 1)[:, None], weights)
        merit = tl.where(experts == at, _OUT, merit)
    if RENORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + eps
    inside = (tokens < T) & (choices < k)
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids, inside & (ids >= 0) & (ids < E), 0.0).to(tl.float32)
    tl.store(topk_ids + tokens * k + choices, ids, inside)
    tl.store(topk_weights + tokens * k + choices, weights * scale, inside)
