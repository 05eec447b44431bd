"""How much memory judging a case takes, estimated before anything is allocated."""

from collections.abc import Callable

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
_FIXED = 2**25  # small tensors, and the allocator's rounding


def peak_bytes(case: Case, device_type: str, target_need: Callable[[Case], int] | None = None) -> int:
    """For the problem, its guarded copy, the target and the oracle, beyond what an idle worker holds."""
    split, T = case.split or Split(), max((case.tokens, *case.calls))
    rows = T * case.hidden * case.item_bytes
    held = _layer_bytes(case) // case.tp_size + rows * (1 + case.strided_x)
    # One copy is ours and one the target's. Later calls bring another each, and new adapters with relations.
    problem = held * (2 + (bool(case.calls) or case.relations)) + 4 * _adapter_bytes(case) * case.relations
    problem += held * (split.tp - 1) * split.sharded_adapters + 10 * rows * split.world * (split.world > 1)
    if split.transport != "in-turn":
        problem += split.world * 2 * held
    target = (target_need or _usual_need)(case)
    building = _layer_bytes(case) * (1 + (case.values in ("constant", "positive", "cancelling")) + (case.tp_size > 1))
    building += max(12 * T * case.hidden, 4 * T * case.hidden + 20 * T * case.experts) + 5 * 8 * min(
        GENERATOR_ELEMENTS[device_type], len(case.owned_experts) * case.hidden * case.intermediate
    )
    return int(_FIXED + max(building, problem + target + 2 * rows + _oracle_bytes(case, T, device_type)))


def _adapter_bytes(case: Case) -> int:
    experts = case.experts if case.local_experts is None else len(case.local_experts)
    factors = case.slots * experts * (case.hidden + case.intermediate) * max(case.ranks, default=0)
    return (2 + case.gated) * factors * case.item_bytes


def _layer_bytes(case: Case) -> int:
    return case.weight_bytes + _adapter_bytes(case)


def _usual_need(case: Case) -> int:
    """A target that does not say is taken to keep a packed copy of the layer, and every stage of every pair."""
    pairs = max((case.tokens, *case.calls)) * case.top_k
    return _layer_bytes(case) + pairs * (case.hidden + 3 * case.intermediate) * case.item_bytes


def _oracle_bytes(case: Case, T: int, device_type: str) -> int:
    H, I, k = case.hidden, case.intermediate // case.tp_size, case.top_k
    if is_sampled(T, k, H, I, device_type):
        T = SAMPLED_TOKENS
    rank, shared = max(case.ranks, default=0), case.shared_intermediate
    # The counts are of float64 tensors alive at once, in the budget, among the witnesses, and for one expert.
    budgeted = min(T, max(1, BUDGET_ELEMENTS[device_type] // (k * max(H, I, rank) + shared)))
    budget = 8 * budgeted * k * (14 * H + 18 * I)
    witnessed = min(T, max(4, WITNESS_ELEMENTS[device_type] // (WITNESSES * (k * max(H, I, rank, WITNESSES) + shared))))
    item = 4 if device_type == "cpu" and case.dtype != "float32" else 8
    witnesses = item * WITNESSES * witnessed * (k * max(3 * I + 5 * H, 8 * I, 4 * rank) + 4 * WITNESSES + 5 * shared)
    return 5 * 8 * T * H + 4 * 8 * H * max(I, shared) + max(budget, witnesses)
