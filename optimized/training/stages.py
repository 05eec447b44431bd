"""The launchers of the backward pass. They expect contiguous tensors, and their device to be current."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.optimized import cards
from moecheck.optimized.kernels.activate import Parameters
from moecheck.optimized.kernels.activate_back import activate_back_kernel, add_dots_kernel
from moecheck.optimized.kernels.factor_gradient import factor_gradient_kernel
from moecheck.optimized.kernels.group_keys import group_keys_kernel
from moecheck.optimized.kernels.project_back import project_back_kernel
from moecheck.optimized.kernels.shrink_back import shrink_back_kernel
from moecheck.optimized.launching import cdiv, next_power_of_2
from moecheck.optimized.packing import Matrix
from moecheck.optimized.stages import emits_ptx
from moecheck.optimized.stored import StoredMatrix
from moecheck.optimized.tiling import Tile, factor_tile

_KEYS = 1024  # a program


class Groups(NamedTuple):
    """The pairs of each slot and local expert, ascending. An alignment leaves that order to chance."""

    order: Tensor  # [T·k]
    starts: Tensor  # [L·E_local + 1]
    listed: Tensor | None  # with fewer pairs than groups: [T·k] groups, among which are all that have any

    @classmethod
    def of(cls, pairs: AlignProblem, local_experts: int) -> "Groups":
        assert pairs.slot_enabled is not None
        ids, slots = pairs.topk_ids, len(pairs.slot_enabled)
        count = slots * local_experts
        keys = ids.new_empty(pairs.pairs, dtype=torch.int16 if count < 2**15 else torch.int32)  # half the sort's passes
        group_keys_kernel[(cdiv(len(keys), _KEYS),)](
            *(ids, pairs.token_slot, pairs.slot_enabled, pairs.expert_map, keys),
            *(len(keys), ids.shape[1], pairs.experts, slots, local_experts),
            PAIRS=_KEYS,
        )
        keys, order = keys.sort(stable=True)
        every_group = torch.arange(count + 1, dtype=keys.dtype, device=keys.device)
        starts = torch.searchsorted(keys, every_group, out_int32=True)
        listed = starts.diff().topk(len(keys)).indices.int() if len(keys) < count else None
        return cls(order.int(), starts, listed)


def shrink_back(
    gradients: Sequence[Tensor], lora_bs: Sequence[Tensor], ranks: int, pairs: int, by_slot: Alignment, tile: Tile
) -> Tensor:
    """The gradient of `v·Aᵀ`, [T·k, ranks]. For gate and up, `ranks` is that of their As together, or of their one."""
    (_, E, N, R), (slots, blocks) = lora_bs[0].shape, by_slot.block_experts.shape
    out = gradients[0].new_empty(pairs, ranks)
    shrink_back_kernel[(blocks * cdiv(R, tile.outputs), slots)](
        *(*gradients, None)[:2],
        *(*lora_bs, None)[:2],
        *(out, by_slot.sorted_ids, by_slot.block_experts, pairs, pairs // len(gradients[0]), E, blocks, N, R),
        SIDE_BY_SIDE=ranks > R,
        PAIRS=tile.pairs,
        RANKS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def project_back(
    gradients: Sequence[Tensor],
    matrices: Sequence[Matrix | StoredMatrix],
    adapters: tuple[Tensor, Tensor] | None,
    inputs: int,
    pairs: AlignProblem,
    by_expert: Alignment,
    tile: Tile,
) -> Tensor:
    """The gradient of the input of gate and up, or of one projection: [T·k, inputs]. `adapters` are d·B and A."""
    (rows, N), is_gated = gradients[0].shape, len(matrices) == 2
    out, (d_shrunk, lora_a) = gradients[0].new_empty(pairs.pairs, inputs), adapters or (None, None)
    L, E, R, _ = (0, 0, 0, 0) if lora_a is None else lora_a.shape
    project_back_kernel[(len(by_expert.block_experts) * cdiv(inputs, tile.outputs),)](
        *(gradients[0], gradients[1] if is_gated else None, matrices[0], matrices[1] if is_gated else None),
        *(d_shrunk, lora_a, out, by_expert.sorted_ids, by_expert.block_experts, pairs.token_slot, pairs.slot_enabled),
        *(pairs.pairs, pairs.topk_ids.shape[1], E, L, pairs.pairs // rows, N, inputs, R),
        PAIRS=tile.pairs,
        COLUMNS=tile.outputs,
        DEPTH=tile.depth,
        RANKS=min(tile.depth, next_power_of_2(max(16, R))),
        STORED=isinstance(matrices[0], StoredMatrix),
        PTX=emits_ptx(out.device),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def activate_back(
    f: Activation, d_hidden: Tensor, projected: Sequence[Tensor], weights: Tensor | None, experts: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The gradients of `projected` and of the routing weights. `d_hidden` becomes the weighted activation."""
    gradients = [torch.empty_like(each) for each in projected]
    d_weights = d_hidden.new_zeros(experts.shape, dtype=torch.float32)
    (gate, up), (d_gate, d_up) = ((*each, None)[:2] for each in (projected, gradients))
    rows, columns = _row_tile(d_hidden)
    activate_back_kernel[(cdiv(len(d_hidden), rows),)](
        *(d_hidden, gate, up, weights, experts, d_gate, d_up, d_weights, *d_hidden.shape, Parameters.of(f)),
        NAME=f.curve,
        ROWS=rows,
        COLUMNS=columns,
    )
    return gradients, d_weights


def add_dots(out: Tensor, by_token: Tensor, table: Tensor, experts: Tensor, by_expert: bool) -> None:
    """Add to `out` [T, k] the dot product of each token's row with its pair's, or its expert's."""
    rows, columns = _row_tile(by_token)
    add_dots_kernel[(cdiv(out.numel(), rows),)](
        *(by_token, table, experts, out, out.numel(), out.shape[1], by_token.shape[1]),
        BY_EXPERT=by_expert,
        ROWS=rows,
        COLUMNS=columns,
    )


def factor_gradient(
    wide: Tensor, low: Tensor, weights: Tensor | None, groups: Groups, like: Tensor, is_a: bool
) -> Tensor:
    """`wide` has a row for each token, or for each pair. `low` [T·k, R] may be some columns of a wider tensor."""
    out, N, R = torch.empty_like(like) if groups.listed is None else torch.zeros_like(like), wide.shape[1], low.shape[1]
    tile = factor_tile(wide.device, wide.dtype, N, R)
    programs = min(len(groups.starts) - 1, len(low)) * cdiv(N, tile.outputs) * cdiv(R, tile.depth)
    factor_gradient_kernel[(programs,)](
        *(wide, low, weights, *groups, out, len(low) // len(wide), N, R, low.stride(0), *((1, N) if is_a else (R, 1))),
        PAIRS=tile.pairs,
        COLUMNS=tile.outputs,
        RANKS=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _row_tile(rows: Tensor) -> tuple[int, int]:
    return (4, 256) if cards.of(rows.device) else (64, min(256, next_power_of_2(rows.shape[1])))
