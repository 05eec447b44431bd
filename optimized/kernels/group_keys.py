"""What the backward pass sorts pairs by."""

import triton
import triton.language as tl

from moecheck.optimized.kernels.align import local_experts, token_slots


@triton.jit(do_not_specialize=["P", "k", "E", "L", "local"])
def group_keys_kernel(
    topk_ids: tl.tensor,  # [P / k, k]
    token_slot: tl.tensor,
    slot_enabled: tl.tensor,
    expert_map: tl.tensor,
    keys: tl.tensor,  # [P]: slot · local + local expert, or L · local for a pair with no adapter here
    P: tl.tensor,
    k: tl.tensor,
    E: tl.tensor,
    L: tl.tensor,
    local: tl.tensor,  # how many experts are
    PAIRS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    experts = local_experts(topk_ids, expert_map, pairs, pairs < P, E)
    slots = token_slots(token_slot, slot_enabled, pairs // k, pairs < P, L)
    tl.store(keys + pairs, tl.where((experts >= 0) & (slots >= 0), slots * local + experts, L * local), pairs < P)
