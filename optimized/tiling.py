"""Tile sizes, chosen from shapes alone: no tuning at first call, and nothing read back from the device."""

from dataclasses import dataclass, replace

import torch

from moecheck.optimized import cards
from moecheck.optimized.launching import next_power_of_2
from moecheck.optimized.packing import MXFP4_DEPTH

STORED = "stored"


@dataclass(frozen=True)
class Tile:
    """One program's share of a matmul: `pairs` by `outputs`, stepping `depth` inputs at a time."""

    pairs: int
    outputs: int
    depth: int
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class Tiling:
    gate_up: Tile
    down: Tile  # with the same `pairs`, since one alignment serves both
    shrink: Tile
    expand_ranks: int


# By pairs a block: gate and up, then down. Measured on Hopper with benchmarks/tune.py.
_MXFP4 = {
    16: (Tile(16, 64, 128), Tile(16, 128, 128)),
    32: (Tile(32, 64, 128, 4, 4), Tile(32, 64, 128, 4, 4)),
    64: (Tile(64, 128, 128), Tile(64, 128, 128)),
    128: (Tile(128, 128, 128, 8), Tile(128, 128, 128)),
}
_PLAIN = {
    16: (Tile(16, 64, 128), Tile(16, 128, 128, 8)),
    32: (Tile(32, 128, 128, 8), Tile(32, 64, 128)),
    64: (Tile(64, 64, 64, 4, 4), Tile(64, 128, 64)),
    128: (Tile(128, 128, 64, 8, 4), Tile(128, 128, 64)),
}
# Not tuned. A step is one block of scales, and its sum needs registers beside the accumulators.
_FP8 = {pairs: (Tile(min(pairs, 64), 64, 128), Tile(min(pairs, 64), 128, 128)) for pairs in _PLAIN}
# Not tuned. One stage: a weight's value is loaded by its code, and such chains of loads are left unpipelined.
_STORED = {pairs: (Tile(min(pairs, 64), 64, 64, 4, 1),) * 2 for pairs in _PLAIN}
# The tensor cores would cut float32 to TF32, so it is multiplied on the ordinary cores, in small tiles.
_FLOAT32 = Tile(16, 32, 32, 4, 2)
_HOPPER_SHARED_BYTES = 227 * 1024


def choose_tiling(
    device: torch.device, dtype: torch.dtype, weight_format: str, load: float, slots: int, rank: int, width: int = 256
) -> Tiling:
    """`load` is the mean number of pairs an expert. The format is `STORED` for weights that were not packed.

    `width` is the larger of H and I. Only the interpreter's tiles depend on it, since they need no compiling.
    """
    card = cards.of(device)
    if card is None:
        # The interpreter's cost is mostly by operation: few tiles, but none larger than the problem needs.
        columns, ranks = _covering(width, 256), _covering(rank, 64)
        tile = Tile(16 if load <= 16 else 64, columns, MXFP4_DEPTH)
        return Tiling(tile, tile, Tile(16 if load <= 16 * slots else 64, 2 * ranks, columns), ranks)
    tiling = gpu_tiling(dtype, weight_format, load, slots, rank)
    if card.shared_bytes < _HOPPER_SHARED_BYTES:
        small = Tile(min(tiling.gate_up.pairs, 32), 32, tiling.gate_up.depth, 4, min(tiling.gate_up.stages, 2))
        return Tiling(small, small, replace(tiling.shrink, depth=64, stages=2), 16)
    return tiling


def gpu_tiling(dtype: torch.dtype, weight_format: str, load: float, slots: int, rank: int) -> Tiling:
    if dtype == torch.float32:
        packed = replace(_FLOAT32, depth=MXFP4_DEPTH, outputs=16)
        tile = {"plain": _FLOAT32, STORED: replace(_FLOAT32, stages=1)}.get(weight_format, packed)
        return Tiling(tile, tile, _FLOAT32, 16)
    # Blocks hold a group of mean size whole. Larger ones pay only once groups fill a few of them.
    pairs = 128 if load > 160 else 64 if load > 26 else 32 if load > 13 else 16
    gate_up, down = {"plain": _PLAIN, "mxfp4": _MXFP4, "fp8": _FP8, "int8": _FP8, STORED: _STORED}[weight_format][pairs]
    ranks = _covering(rank, 64)
    if load < 1:  # narrow tiles of ranks make enough programs to fill the card
        shrink = Tile(16, min(32, ranks), 256, 4, 4)
    else:
        shrink = Tile(16, ranks, 128, 4, 4) if load <= 16 * slots else Tile(64, ranks, 64, 4, 4)
    return Tiling(gate_up, down, shrink, ranks)


def backward_tile(device: torch.device, dtype: torch.dtype, weight_format: str, pairs: int, width: int) -> Tile:
    """Of `project_back`, for the forward pass's blocks of pairs. MXFP4 fixes its width.

    Only the tiles for plain weights were measured, with benchmarks/tune_training.py.
    """
    card, is_mxfp4 = cards.of(device), weight_format == "mxfp4"
    if card is None:
        return Tile(pairs, MXFP4_DEPTH if is_mxfp4 else _covering(width, 256), _covering(width, 256))
    if dtype == torch.float32 or card.shared_bytes < _HOPPER_SHARED_BYTES:
        return Tile(pairs, MXFP4_DEPTH if is_mxfp4 else 32, 16 if is_mxfp4 else 32, 4, 1)
    if weight_format == STORED:
        return Tile(pairs, 64, 32, 4, 1)
    if pairs == 128 and weight_format == "plain":
        return Tile(pairs, 256, 64, 8, 3)
    return Tile(pairs, 128, 64, 8 if pairs == 128 else 4, 3)


def factor_tile(device: torch.device, dtype: torch.dtype, width: int, rank: int) -> Tile:
    """Of `factor_gradient`: `outputs` columns by `depth` ranks, stepping `pairs` at a time."""
    if (card := cards.of(device)) is None:
        return Tile(64, _covering(width, 512), _covering(rank, 256))
    if dtype == torch.float32 or card.shared_bytes < _HOPPER_SHARED_BYTES:
        return Tile(32, 64, _covering(rank, 32), 4, 2)
    return Tile(64, 128, _covering(rank, 128), 8 if rank > 64 else 4, 3)


def _covering(size: int, most: int) -> int:
    """The least side of a tile that holds `size`, up to `most`."""
    return min(most, next_power_of_2(max(16, size)))
