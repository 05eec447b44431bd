"""A plain Triton MoE+LoRA layer's kernels, with each indexing and bounds fault one `FAULT` away."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)  # pairs
TILE = tl.constexpr(64)  # inputs, outputs or ranks


@triton.jit
def align_kernel(
    topk_ids: tl.tensor,
    ids_stride: tl.tensor,
    token_slot: tl.tensor,  # None for the base list
    active_slots: tl.tensor,  # the slot of each list
    expert_map: tl.tensor,
    sorted_ids: tl.tensor,
    block_experts: tl.tensor,
    P: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    PAIRS: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    pairs, row = tl.arange(0, PAIRS), tl.program_id(0)
    if FAULT == "ids-strides-ignored":
        ids_stride = k
    expert = tl.load(topk_ids + pairs // k * ids_stride + pairs % k, pairs < P, -1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, expert >= 0, -1)
    if token_slot is not None:
        if FAULT == "slot-map-as-int32":
            token_slot = token_slot.to(tl.pointer_type(tl.int32))
        slot = tl.load(token_slot + pairs // k, pairs < P, -1)
        expert = tl.where((slot >= 0) & (slot == tl.load(active_slots + row)), expert, -1)
    hits = (expert[:, None] == tl.arange(0, EXPERTS)[None, :]).to(tl.int32)
    padded = (tl.sum(hits, 0) + BLOCK - 1) // BLOCK * BLOCK
    position = tl.sum(hits * ((tl.cumsum(padded, 0) - padded)[None, :] + tl.cumsum(hits, 0) - 1), 1)
    tl.store(sorted_ids + row * blocks * BLOCK + position, pairs, expert >= 0)
    tl.store(block_experts + row * blocks + position // BLOCK, expert, (expert >= 0) & (position % BLOCK == 0))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, FAULT: tl.constexpr) -> tl.tensor:
    if FAULT == "tf32-for-float32":
        acc = tl.dot(a, b, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _mxfp4(
    weight: tl.tensor, scales: tl.tensor, at: tl.tensor, inside: tl.tensor, rows_inside: tl.tensor, FAULT: tl.constexpr
) -> tl.tensor:
    nibble = (at + 1) % 2 if FAULT == "nibbles-swapped" else at % 2
    code = (tl.load(weight + at // 2, inside, 0).to(tl.int32) >> (4 * nibble)) & 15
    scale = tl.load(scales + at // 32, rows_inside if FAULT == "scales-read-past-end" else inside, 127).to(tl.int32)
    size = tl.where(code & 6 == 0, code & 1, (2 + (code & 1)) << (((code & 6) >> 1) - 1)).to(tl.float32) / 2
    return tl.where(code < 8, size, -size) * (scale << 23).to(tl.float32, bitcast=True)


@triton.jit
def base_kernel(
    v: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    block_experts: tl.tensor,
    P: tl.tensor,
    pairs_per_row: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FAULT: tl.constexpr,
) -> None:
    expert = tl.load(block_experts + tl.program_id(0))
    if expert < 0:
        return
    pairs = tl.load(sorted_ids + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None].to(tl.int64)
    if FAULT != "offsets-in-int32":
        expert = expert.to(tl.int64)
    real = pairs < (P - 1 if FAULT == "last-pair-taken-for-padding" else P)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((BLOCK, TILE), tl.float32)
    for step in range(K // TILE if FAULT == "k-tail-dropped" else tl.cdiv(K, TILE)):
        depth = step * TILE + tl.arange(0, TILE)
        in_v = real if FAULT == "unmasked-load" else real & (depth < K)[None, :]
        rows = tl.load(v + pairs // pairs_per_row * K + depth[None, :], in_v, 0.0)
        at, inside = (expert * N + columns) * K + depth[:, None], (columns < N) & (depth < K)[:, None]
        if scales is None:
            tile = tl.load(weight + at, inside, 0.0)
        else:
            tile = _mxfp4(weight, scales, at, inside, columns < N, FAULT).to(rows.dtype)
        acc = _dot(rows, tile, acc, FAULT)
    if bias is not None:
        acc += tl.load(bias + expert * N + columns, columns < N, 0.0)
    tl.store(out + pairs * N + columns, acc, real if FAULT == "unmasked-store" else real & (columns < N))


@triton.jit
def lora_kernel(
    v: tl.tensor,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    out: tl.tensor,
    sorted_ids: tl.tensor,
    block_experts: tl.tensor,
    active_slots: tl.tensor,
    slot_enabled: tl.tensor,
    P: tl.tensor,
    pairs_per_row: tl.tensor,
    E: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    FAULT: tl.constexpr,
) -> None:
    block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    expert = tl.load(block_experts + block)
    if expert < 0:
        return
    slot = tl.load(active_slots + tl.program_id(1))
    if tl.load(slot_enabled + slot) == 0:
        return
    pairs, lanes = tl.load(sorted_ids + block * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, TILE)
    for first_rank in range(0, 1 if FAULT == "one-tile-of-ranks" else R, TILE):
        ranks = first_rank + lanes
        low = tl.zeros((BLOCK, TILE), tl.float32)
        for start in range(0, K, TILE):
            depth = start + lanes
            rows = tl.load(v + pairs // pairs_per_row * K + depth[None, :], (pairs < P) & (depth < K)[None, :], 0.0)
            at = ((slot * E + expert) * R + ranks[None, :]) * K + depth[:, None]
            low = _dot(rows, tl.load(lora_a + at, (ranks < R)[None, :] & (depth < K)[:, None], 0.0), low, FAULT)
        for start in range(0, N, TILE):
            columns = start + lanes[None, :]
            at = ((slot * E + expert) * N + columns) * R + ranks[:, None]
            b = tl.load(lora_b + at, (ranks < R)[:, None] & (columns < N), 0.0)
            before = tl.load(out + pairs * N + columns, (pairs < P) & (columns < N), 0.0).to(tl.float32)
            tl.store(out + pairs * N + columns, _dot(low.to(b.dtype), b, before, FAULT), (pairs < P) & (columns < N))
        tl.debug_barrier()  # the next tile of ranks reads what other threads have just stored
