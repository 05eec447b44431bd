"""How much memory judging a case takes, estimated before anything is allocated."""

from collections.abc import Callable
from dataclasses import replace

from moecheck.core.case import Case, Split
from moecheck.core.chunks import (
    BUDGET_ELEMENTS,
    GENERATOR_ELEMENTS,
    SAMPLED_TOKENS,
    WITNESS_ELEMENTS,
    WITNESSES,
    is_sampled,
)

# What an idle worker holds: torch and Triton on the host, and a CUDA context on a card.
PROCESS_BYTES = {"cpu": 384 * 2**20, "cuda": 640 * 2**20}
# Small tensors and the allocator's rounding. On the host, freed blocks that malloc cannot reuse come on top.
_FIXED, _HOST_SLACK = 2**24, 1.15


def is_light(case: Case) -> bool:
    """Whether the host builds and judges it even for a target on a GPU.

    The oracle is thousands of small steps. Workers that share a card wait for their turn on it at each, and one core
    is through with a case of this size sooner.
    """
    T, H, I = max((case.tokens, *case.calls)), case.hidden, case.intermediate
    width = case.top_k * (I + 2 * case.rank) + case.shared_intermediate
    rows = T * case.top_k * max(H, I, case.rank)
    return T * H * width <= 2**25 and rows <= 2**16 and case.weight_bytes + _adapter_bytes(case) <= 2**26


def peak_bytes(case: Case, device_type: str, target_need: Callable[[Case], int] | None = None) -> int:
    """For the problem, its guarded copy, the target and the oracle, beyond what an idle worker holds."""
    split, T = case.split or Split(), max((case.tokens, *case.calls))
    whole, rows = case.weight_bytes + _adapter_bytes(case), T * case.hidden * case.item_bytes
    layer = whole // case.tp_size
    held = layer + rows * (1 + case.strided_x)
    # One copy is ours and one the target's. Later calls bring more, and relations bring other adapters too.
    problem = held * (2 + bool(case.calls) + 2 * case.relations) + 2 * _adapter_bytes(case) * case.relations
    if case.split:  # and each rank's share, output, truth and σ are kept for the sum
        problem += (rows + 16 * T * case.hidden) * split.world + layer * split.tp * split.sharded_adapters // 2
        problem += 2 * held * split.world * (split.transport != "in-turn")
    need = (target_need or usual_need)(_one_rank(case))
    if case.stage != "layer" and not (device_type == "cuda" and is_light(case)):
        # A stage's output has a row for each pair, and its truth, σ and z are all held in float64.
        problem += 64 * T * max(case.top_k * max(case.hidden, 2 * case.intermediate), case.experts)
    if case.split:  # the target holds one rank's share at a time
        share = max(map(len, _placement(case))) / case.experts / (1 if split.sharded_adapters else split.tp)
        problem -= int(layer * (1 - min(1, 2 * share)))
    if device_type == "cuda" and is_light(case):
        return _FIXED + held * (1 + bool(case.calls) + 2 * case.relations) + need
    packed = min(
        need, case.weight_bytes * (case.weight_format == "mxfp4" or not target_need) + _adapter_bytes(case, 16)
    )  # is taken to stay while the oracle works; the rest lasts for a call
    judging = problem + packed + 2 * rows + max(need - packed, _oracle_bytes(case, T, device_type))

    building = whole * (1 + (case.values in ("constant", "positive", "cancelling")) + (case.tp_size > 1))
    building += T * (8 * case.hidden + 20 * case.experts)
    largest = max(case.hidden, case.intermediate) * max(min(case.hidden, case.intermediate), *case.ranks, 1)
    building += 32 * min(GENERATOR_ELEMENTS[device_type], _local_experts(case) * largest)
    return int(_FIXED + max(building, judging) * (_HOST_SLACK if device_type == "cpu" else 1))


def _local_experts(case: Case) -> int:
    return case.experts if case.local_experts is None else len(case.local_experts)


def _adapter_bytes(case: Case, rank_multiple: int = 1) -> int:
    rank = case.rank
    factors = case.slots * _local_experts(case) * (case.hidden + case.intermediate) * (rank + -rank % rank_multiple)
    return (2 + case.gated) * factors * case.item_bytes


def usual_need(case: Case, copies: int = 1) -> int:
    """A target that does not say is taken to pack a copy of the layer in pieces, and keep every stage of every pair."""
    pairs = max((case.tokens, *case.calls)) * (case.top_k + bool(case.shared_intermediate))
    stages = pairs * (case.hidden + 3 * case.intermediate // case.tp + 3 * case.rank) * case.item_bytes
    layer = (case.weight_bytes + _adapter_bytes(case, 16)) // case.tp
    return copies * (layer + stages) + min(8 * case.weight_bytes // case.tp, 2**27)


def _placement(case: Case) -> list[tuple[int, ...]]:
    """The experts of each expert-parallel rank that the case runs."""
    if case.split is None:
        return [case.owned_experts]
    return [case.split.local_experts(case.experts, rank) for rank in range(case.split.ep)]


def _one_rank(case: Case) -> Case:
    """The part of a split that the target is given at one time, on the rank with the most experts."""
    if case.split is None:
        return case
    local = max(_placement(case), key=len) if case.split.ep > 1 else None
    return replace(case, split=None, local_experts=local, tp_size=case.split.tp)


def _local_pairs(case: Case) -> float:
    """How many of a token's pairs fall to the busiest rank, on average."""
    E, k = case.experts, case.top_k
    # Hot and sparse routing fill their favourites first. Skewed routing takes its own about twice as often.
    favourites = {"hot": range(E - 1, E), "sparse": range(1, E, 3), "skewed": range(0, E, 8)}.get(
        case.routing, range(0)
    )
    n = len(favourites)
    to_them = min(n, k * 2 * n / (E + n) if case.routing == "skewed" else k)

    def pairs(local: tuple[int, ...]) -> float:
        held = len(set(favourites).intersection(local))
        return to_them * held / max(1, n) + (k - to_them) * (len(local) - held) / max(1, E - n)

    return (k if not case.has_expert_map else max(map(pairs, _placement(case)))) * (0.75 if case.negative_ids else 1)


def _oracle_bytes(case: Case, T: int, device_type: str) -> int:
    """The factors count the tensors that are alive at once. `benchmarks/memory_estimates.py` checks them."""
    H, k, rank = case.hidden, case.top_k, case.rank
    I = case.intermediate // (1 if case.split and case.split.sharded_adapters else case.tp)
    shared = case.shared_intermediate // case.tp * (case.local_experts is None or 0 in case.local_experts)
    if is_sampled(T, k, H, I, device_type):
        T = SAMPLED_TOKENS
    pairs = _local_pairs(case)
    budgeted = min(T, max(1, BUDGET_ELEMENTS[device_type] // (k * max(H, I, rank) + shared)))
    budget = 8 * budgeted * (pairs * max(14 * H + 6 * I, 14 * I) + 4 * k * H + 14 * shared)

    width = k * max(H, I, rank, WITNESSES) + shared
    witnessed = min(T, max(4, WITNESS_ELEMENTS[device_type] // (WITNESSES * width)))
    activating = (7 + case.gated + case.activation.startswith(("gelu", "swiglu"))) * I
    projecting = (4 + case.gated + 3 * case.fp8_activations) * I + 4 * H + 5 * rank
    in_experts = pairs * (max(activating, projecting) + H * case.weight_on_input)
    in_shared = pairs * ((2 + case.gated) * I + 2 * H) + k * H + 10 * shared + 5 * H * bool(shared)
    per_token = max(in_experts, in_shared, (k + 6) * H + WITNESSES)
    groups = 6 * WITNESSES**2 * min(_local_experts(case), witnessed * k)
    item = 4 if device_type == "cpu" and case.dtype != "float32" else 8
    witnesses = item * (WITNESSES * witnessed * per_token + groups)
    return int((5 + 6 * case.relations) * 8 * T * H + 4 * 8 * H * max(I, shared) * bool(pairs) + max(budget, witnesses))
