"""How much memory judging a case takes, estimated before anything is allocated."""

from moecheck.core.case import Case
from moecheck.core.counter import CHUNK_ELEMENTS
from moecheck.oracle.layer import BUDGET_ELEMENTS, WITNESS_ELEMENTS
from moecheck.oracle.witnesses import WITNESSES

_FIXED = 2**27  # noise tables, the matmul library's workspace and the allocator's rounding


def peak_bytes(case: Case, device_type: str) -> int:
    """An upper estimate for the problem, its guarded copy, a target that keeps a third, and the oracle."""
    T, H, I, k = case.tokens, case.hidden, case.intermediate, case.top_k
    E, item = len(case.owned_experts), 4 if case.dtype == "float32" else 2
    rank = max(case.ranks, default=0)
    weights = 3 * E * H * I * {"plain": item, "mxfp4": 17 / 32}.get(case.weight_format, 1.04)
    adapters = 3 * case.slots * E * (H + I) * item
    problem = weights + adapters * rank + T * (H * item + 8 * k)
    target = weights + adapters * (rank + 15) + T * k * (H + I + 3 * rank) * item + 8 * (case.slots + 1) * T * k

    width = k * max(H, I, rank, WITNESSES)
    # Counts of float64 tensors alive at once: of the generator, the budget, the witnesses, and one expert.
    generating = 4 * 8 * min(CHUNK_ELEMENTS[device_type], E * max(H, rank) * max(I, rank)) + 32 * T * case.experts
    budget = 22 * 8 * min(BUDGET_ELEMENTS[device_type], T * width)
    witnesses = 12 * 8 * min(max(WITNESS_ELEMENTS[device_type], 4 * WITNESSES * width), WITNESSES * T * width)
    oracle = 8 * 8 * T * H + 6 * 8 * H * I + max(generating, budget, witnesses)
    return int(_FIXED + 2 * problem + target + oracle)
