"""The launchers of the layer's arithmetic. They expect contiguous tensors, and their device to be current."""

import math

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.alignment import Alignment
from moecheck.core.dtypes import FP8
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.problem import Problem
from moecheck.optimized import cards
from moecheck.optimized.encoding import encode
from moecheck.optimized.kernels.activate import Parameters, activate_kernel
from moecheck.optimized.kernels.combine import combine_kernel
from moecheck.optimized.kernels.expand import expand_kernel
from moecheck.optimized.kernels.project import project_kernel
from moecheck.optimized.kernels.project_stored import project_stored_kernel
from moecheck.optimized.kernels.quantize import quantize_kernel
from moecheck.optimized.kernels.shrink import shrink_kernel
from moecheck.optimized.launching import cdiv, next_power_of_2
from moecheck.optimized.limits import require_activation
from moecheck.optimized.packing import Matrix
from moecheck.optimized.stored import StoredMatrix
from moecheck.optimized.tiling import Tile

_LEAST_DEPTH = 16  # of a `tl.dot`


def shrink(
    v: Tensor, pairs: int, lora_a: Tensor, by_slot: Alignment, tile: Tile, weights: Tensor | None = None
) -> Tensor:
    """`v·Aᵀ` for each pair with an adapter, [T·k, R]. `v` has a row for each token, or for each pair."""
    (_, E, R, K), (slots, blocks) = lora_a.shape, by_slot.block_experts.shape
    out = v.new_empty(pairs, R)
    shrink_kernel[(blocks * cdiv(R, tile.outputs), slots)](
        *(v, lora_a, weights, out, by_slot.sorted_ids, by_slot.block_experts),
        *(pairs, pairs // len(v), E, blocks, R, K),
        PAIRS=tile.pairs,
        RANKS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def expand(
    shrunk: Tensor, lora_b: Tensor, out: Tensor, by_slot: Alignment, tile: Tile, weights: Tensor | None = None
) -> None:
    """Add `shrunk·Bᵀ` to the rows of `out` [T·k, N] whose pairs have an adapter. Both may be views."""
    (_, E, N, R), (slots, blocks) = lora_b.shape, by_slot.block_experts.shape
    outputs = 64 if cards.of(out.device) else 256
    expand_kernel[(blocks * cdiv(N, outputs), slots)](
        *(shrunk, lora_b, weights, out, by_slot.sorted_ids, by_slot.block_experts),
        *(len(out), E, blocks, N, R, shrunk.stride(0), *out.stride()),
        PAIRS=tile.pairs,
        OUTPUTS=outputs,
        RANKS=tile.outputs,
    )


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """Of [rows, I]. Gate and up may be views with equal strides."""
    require_activation(activation)
    out = up.new_empty(up.shape)
    rows, columns = (4, 256) if cards.of(up.device) else (64, 256)
    activate_kernel[(cdiv(len(up), rows), cdiv(up.shape[1], columns))](
        *((up, None) if gate is None else (gate, up)),
        *(out, *up.shape, *up.stride(), Parameters.of(activation)),
        NAME=activation.curve,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def project(
    p: Problem,
    v: Tensor,
    matrices: tuple[Matrix, Matrix | None],
    by_expert: Alignment,
    shrunk: Tensor | None,
    tile: Tile,
    expand_ranks: int,
) -> Tensor:
    """From `p.x`, with gate and up or an ungated up, the activated [T·k, I]. From that, with down, [T·k, H]."""
    (first, second), activated = matrices, v is p.x
    pairs, N = p.topk_ids.numel(), p.intermediate if activated else p.hidden
    out, input_weights = v.new_empty(pairs, N), p.topk_weights if p.weight_on_input and activated else None
    v_scales = None
    if p.fp8_activations:
        v, v_scales = quantize(v, grouped=first.block_scales is not None)
    elif rule := (p.up if activated else p.down).input_quantization:
        v, v_scales, _ = encode(p, v, rule, FP8)
    adapters = (None, None, None) if shrunk is None else (shrunk, p.token_slot, p.slot_enabled)
    project_kernel[(len(by_expert.block_experts) * cdiv(N, tile.outputs),)](
        *(v, v_scales, first, second, input_weights, out, by_expert.sorted_ids, by_expert.block_experts, *adapters),
        *(pairs, p.top_k, p.local_experts, p.slots, N, v.shape[1]),
        0 if first.lora_b is None else first.lora_b.shape[3],
        Parameters.of(p.activation),
        ACTIVATION=p.activation.curve if activated else None,
        GATED=second is not None,
        PAIRS=tile.pairs,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        RANKS=expand_ranks,
        GROUPED=first.block_scales is not None,
        PTX=emits_ptx(v.device),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def project_stored(
    p: Problem,
    v: Tensor,
    matrices: tuple[StoredMatrix, StoredMatrix | None],
    by_expert: Alignment,
    shrunk: Tensor | None,
    tile: Tile,
    expand_ranks: int,
) -> Tensor:
    """As `project`, for weights of any format and inputs quantized by any rule."""
    (first, second), activated = matrices, v is p.x
    pairs, N, K = p.topk_ids.numel(), p.intermediate if activated else p.hidden, v.shape[1]
    out, input_weights = v.new_empty(pairs, N), p.topk_weights if p.weight_on_input and activated else None
    v_scales, v_group = None, K
    if rule := (p.up if activated else p.down).input_quantization:
        v, v_scales, v_group = encode(p, v, rule, v.dtype)
        input_weights = None  # they are in the codes
    present = [matrix for matrix in matrices if matrix is not None]
    groups = [v_group, *(matrix.group for matrix in present if matrix.scales is not None)]
    span = math.gcd(*(group for group in groups if group < K)) or K
    adapters = (None, None, None) if shrunk is None else (shrunk, p.token_slot, p.slot_enabled)
    project_stored_kernel[(len(by_expert.block_experts) * cdiv(N, tile.outputs),)](
        *(v, v_scales, first, second, input_weights, out, by_expert.sorted_ids, by_expert.block_experts, *adapters),
        *(pairs, p.top_k, p.local_experts, p.slots, N, K),
        0 if first.lora_b is None else first.lora_b.shape[3],
        *(pairs // len(v), v_group, span, Parameters.of(p.activation)),
        ACTIVATION=p.activation.curve if activated else None,
        GATED=second is not None,
        PAIRS=tile.pairs,
        OUTPUTS=tile.outputs,
        DEPTH=min(tile.depth, max(_LEAST_DEPTH, next_power_of_2(span))),
        RANKS=expand_ranks,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def quantize(v: Tensor, grouped: bool) -> tuple[Tensor, Tensor]:
    """`v` in FP8, with a scale for each row, or for each 128 of a row."""
    count, K = v.shape
    width = FP8_BLOCK if grouped else next_power_of_2(K)
    rows, groups = max(1, (2048 if cards.of(v.device) else 2**16) // width), cdiv(K, width)
    out, scales = v.new_empty(count, K, dtype=FP8), v.new_empty(count, groups, dtype=torch.float32)
    quantize_kernel[(cdiv(count, rows), groups)](v, out, scales, count, K, ROWS=rows, WIDTH=width)
    return out, scales


def combine(
    outputs: Tensor,
    topk_ids: Tensor,
    weights: Tensor | None,
    experts: int,
    expert_map: Tensor | None,
    shared: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The weighted sum over each token's local experts: [T·k, H] to [T, H]."""
    (T, k), H = topk_ids.shape, outputs.shape[1]
    out = outputs.new_empty(T, H) if out is None else out
    tokens, columns = (1, 1024) if cards.of(outputs.device) else (64, 256)
    combine_kernel[(cdiv(T, tokens) * cdiv(H, columns),)](
        *(outputs, topk_ids, weights, shared, expert_map, out, T, H, experts), k=k, TOKENS=tokens, COLUMNS=columns
    )
    return out


def emits_ptx(device: torch.device) -> bool:
    card = cards.of(device)
    return card is not None and card.is_nvidia
