"""How much memory judging a case takes, estimated before anything is allocated."""

from collections.abc import Callable
from dataclasses import replace

from moecheck.core.case import Case
from moecheck.core.case_parts import Split
from moecheck.core.chunks import (
    BATCH_ELEMENTS,
    BUDGET_ELEMENTS,
    GENERATOR_ELEMENTS,
    GRADIENT_ELEMENTS,
    KEPT_ELEMENTS,
    MOST_WITNESSED,
    SAMPLED_TOKENS,
    WITNESS_ELEMENTS,
    WITNESSES,
    is_sampled,
)
from moecheck.core.formats import find_format

# What an idle worker holds: torch and Triton on the host, and a CUDA context on a card.
PROCESS_BYTES = {"cpu": 384 * 2**20, "cuda": 640 * 2**20}
# Small tensors and the allocator's rounding. On the host, freed blocks that malloc cannot reuse come on top.
_FIXED, _HOST_SLACK = 2**24, 1.05


def most_workers(device_type: str, memory_budget: int) -> int:
    """As many as may idle in a quarter of the budget."""
    return max(1, memory_budget // 4 // PROCESS_BYTES[device_type])


def is_light(case: Case) -> bool:
    """Whether the host builds and judges it even for a target on a GPU.

    The oracle is thousands of small steps. Workers that share a card wait for their turn on it at each, and one core
    is through with a case of this size sooner.
    """
    T, H, I = max((case.tokens, *case.calls)), case.hidden, case.intermediate
    width = case.top_k * (I + 2 * case.rank) + case.shared_intermediate
    rows = T * _rows_a_token(case) * max(H, I, case.rank)
    return T * H * width <= 2**25 and rows <= 2**16 and case.weight_bytes + _adapter_bytes(case) <= 2**26


def peak_bytes(case: Case, device_type: str, target_need: Callable[[Case], int] | None = None) -> int:
    """For the problem, its guarded copy, the target and the oracle, beyond what an idle worker holds."""
    T, need = max((case.tokens, *case.calls)), (target_need or usual_need)(_one_rank(case))
    rows = T * case.hidden * case.item_bytes * (case.experts if case.stage == "masked" else 1)
    held = _layer_bytes(case) + rows * (1 + case.strided_x)
    # The target gets a copy. Later calls bring more, and relations bring other adapters too.
    copies = held * (1 + bool(case.calls) + 2 * case.relations) + 2 * _adapter_bytes(case) * case.relations
    if case.backward:  # autograd keeps every call's stages, and makes a gradient for each
        need = 2 * need * (1 + len(case.calls)) + 2 * _leaf_elements(_one_rank(case)) * case.item_bytes
    at_once = case.tp if case.split and case.split.sharded_adapters else 1  # ranks, each with its share and a copy
    if case.split:
        copies = 2 * (_layer_bytes(_one_rank(case)) + rows)
    if device_type == "cuda" and is_light(case):
        return _FIXED + at_once * (copies + need)

    if case.split:
        kept = (rows + 16 * T * case.hidden + 2 * held * (case.split.transport != "in-turn")) * case.split.world
        judging = kept + max(at_once * (copies + need), _parts_bytes(case) + _oracle_bytes(case, T, device_type))
    else:  # what the target has packed stays while the oracle works, and the rest lasts for a call
        packs = find_format(case.weight_format).packing > 1 or not target_need or need > case.weight_bytes
        packed = min(need, case.weight_bytes * packs + _adapter_bytes(case, 16))
        judging = copies + packed + max(need - packed, _oracle_bytes(case, T, device_type))
    if case.backward:
        judging += _gradient_bytes(_one_rank(case), T, device_type, case.split.world if case.split else 1)
    if case.stage != "layer":  # its output has a row for each pair, whose truth, σ and z are all held in float64
        judging += 64 * T * max(case.top_k * max(case.hidden, 2 * case.intermediate), case.experts)
    if case.stage == "block":  # the router's bounds, and the terms that the fit of its weights holds at once
        judging += 96 * T * case.experts + 48 * min(BUDGET_ELEMENTS[device_type], _fitted_elements(case, T))
    elif case.stage == "masked":  # the output's copies
        judging += 3 * rows
    peak = max(_building_bytes(case, T, device_type), held + 2 * rows + judging)
    return int(_FIXED + peak * (_HOST_SLACK if device_type == "cpu" else 1))


def _leaf_elements(case: Case) -> int:
    of_weights = _adapter_bytes(case, tp=case.tp_size) + case.weight_bytes // case.tp_size * case.base_gradients
    return of_weights // case.item_bytes + max((case.tokens, *case.calls)) * case.hidden


def _gradient_bytes(case: Case, T: int, device_type: str, ranks: int) -> int:
    """The gradients and their truths in float64, and the larger of the exact pass and the witnesses'."""
    H, I, k, leaves = case.hidden, case.intermediate // case.tp_size, case.top_k, _leaf_elements(case)
    E, width = max(1, _local_experts(case)), max(H, I, case.rank)
    weights = (case.slots * case.rank * (H + I) + H * I * case.base_gradients) * (2 + case.gated)
    affordable = GRADIENT_ELEMENTS[device_type]
    witnessed = min(T * k * H, affordable) + 3 * min(min(E, T * k) * weights, max(3 * affordable, weights))
    exact = T * k * H + 3 * leaves + 30 * min(T * k * width, BUDGET_ELEMENTS[device_type])
    witnesses = WITNESSES * witnessed + 45 * min(WITNESSES * T * k * width, BUDGET_ELEMENTS[device_type])
    decoded = 5 * min(WITNESSES * H * I, max(BUDGET_ELEMENTS[device_type], WITNESSES**2 * width))
    grams = 8 * WITNESSES**2 * min(T, MOST_WITNESSED, affordable // (k * width))
    item = 4 if device_type == "cpu" and case.dtype != "float32" else 8
    truths = ranks + len(case.calls) + 2 * bool(case.calls)  # a further pass has its own, and other adapters
    return 8 * (2 + truths) * leaves + max(8 * exact, item * (witnesses + max(decoded, grams)))


def _rows_a_token(case: Case) -> int:
    """The masked layout has room for every token with every expert."""
    return case.experts if case.stage == "masked" else case.top_k


def _fitted_elements(case: Case, T: int) -> int:
    """With many experts in 16 bits, a token may have dozens of sets to choose from."""
    return T * min(case.experts, 128) * (case.top_k + 1) * max(case.hidden, case.intermediate)


def _building_bytes(case: Case, T: int, device_type: str) -> int:
    copies = 1 + (case.values in ("constant", "positive", "cancelling")) + (case.tp_size > 1)
    largest = max(case.hidden, case.intermediate) * max(min(case.hidden, case.intermediate), *case.ranks, 1)
    temporaries = 32 * min(GENERATOR_ELEMENTS[device_type], _local_experts(case) * largest)
    return (case.weight_bytes + _adapter_bytes(case)) * copies + T * (8 * case.hidden + 20 * case.experts) + temporaries


def _layer_bytes(case: Case) -> int:
    return case.weight_bytes // case.tp_size + _adapter_bytes(case, tp=case.tp_size)


def _parts_bytes(case: Case) -> int:
    """Of the problems that the ranks are judged on, which are all kept for their sum."""
    split = case.split or Split()
    if split.sharded_adapters:  # each is as large as its experts; with all experts, only down is a copy
        return split.tp * _layer_bytes(case) // (1 if split.ep > 1 else 3)
    return case.weight_bytes + (
        split.tp * _adapter_bytes(case, tp=split.tp) if split.ep > 1 else _adapter_bytes(case) // 2
    )


def _local_experts(case: Case) -> int:
    return case.experts if case.local_experts is None else len(case.local_experts)


def _adapter_bytes(case: Case, rank_multiple: int = 1, tp: int = 1) -> int:
    rank = case.rank
    factors = (
        case.slots * _local_experts(case) * (case.hidden + case.intermediate // tp) * (rank + -rank % rank_multiple)
    )
    return (2 + case.gated) * factors * case.item_bytes


def usual_need(case: Case, copies: int = 1) -> int:
    """A target that does not say is taken to pack a copy of the layer in pieces, and keep every stage of every pair."""
    pairs = max((case.tokens, *case.calls)) * (_rows_a_token(case) + bool(case.shared_intermediate))
    stages = pairs * (case.hidden + 3 * case.intermediate // case.tp + 3 * case.rank) * case.item_bytes
    layer = case.weight_bytes // case.tp + _adapter_bytes(case, 16, case.tp)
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
    sharded = case.split and case.split.sharded_adapters
    I = case.intermediate // (1 if sharded else case.tp)
    shared = case.shared_intermediate // case.tp * (case.local_experts is None or 0 in case.local_experts)
    if is_sampled(T, k, H, I, device_type):
        T = SAMPLED_TOKENS
    pairs = _local_pairs(case)
    budgeted = min(T, max(1, BUDGET_ELEMENTS[device_type] // (k * max(H, I, rank) + shared)))
    budget = 8 * budgeted * (pairs * max(14 * H + 6 * I, 14 * I) + 4 * k * H + 14 * shared)

    width = k * max(H, I, rank, WITNESSES) + shared
    witnessed = min(T, MOST_WITNESSED, max(4, WITNESS_ELEMENTS[device_type] // (WITNESSES * width)))
    activating = (9 + case.gated + (case.activation not in ("silu", "silu_no_mul"))) * I
    projecting = max(
        (4 + case.gated + 3 * case.fp8_activations) * I + 5 * H + rank,
        (2 + case.gated) * I + H + (8 if sharded else 5 if case.dtype == "float32" else 4) * rank,
    )
    in_experts = pairs * (max(activating, projecting) + H * case.weight_on_input)
    in_shared = pairs * ((2 + case.gated) * I + 2 * H) + k * H + 10 * shared + 5 * H * bool(shared)
    in_limits = 2 * H + 5 * WITNESSES  # each token has a Gram matrix, and its powers
    per_token = max(in_experts, in_shared, (k + (6 if k > 1 or shared else 3)) * H + WITNESSES, in_limits)
    groups = 6 * WITNESSES**2 * min(_local_experts(case), witnessed * k)
    item = 4 if device_type == "cpu" and case.dtype != "float32" else 8
    witnesses = item * (WITNESSES * witnessed * per_token + groups)
    weights = (2 + case.gated) * H * I * min(_local_experts(case) * (case.slots + 1), T * k)
    decoded = max(min(weights, BATCH_ELEMENTS[device_type]), H * max(I, shared)) * bool(pairs)
    kept = min(weights, KEPT_ELEMENTS) * (1 + len(case.calls) + 2 * case.relations)
    return int((5 + 6 * case.relations) * 8 * T * H + 8 * (4 * decoded + kept) + max(budget, witnesses))
