"""The batch sizes at which MoE kernels, ours among them, change path."""

from moecheck.core.case import Case

_PAIRS = (8, 1024)  # the most of a small batch, and that one thread block sorts at a pair a thread
_LOADS = (13, 16, 26, 96, 112, 144, 160)  # mean pairs an expert past which a larger tile, or a second one, is taken


def dispatch_tokens(case: Case) -> tuple[int, ...]:
    """The token counts on both sides of each threshold, for the experts, top-k and slots of `case`."""
    E, groups = case.experts, case.experts * case.slots
    most_pairs = (*_PAIRS, E - 1, groups // 8, 16 * groups, *(load * E for load in _LOADS))
    return tuple(pairs // case.top_k + step for pairs in most_pairs if pairs >= case.top_k for step in (0, 1))
