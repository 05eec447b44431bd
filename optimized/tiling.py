"""Tile sizes, chosen from shapes alone: no tuning at first call, and nothing read back from the device."""

import functools
from dataclasses import dataclass, replace

import torch
import triton

from moecheck.optimized.packing import MXFP4_DEPTH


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


# By pairs a block: gate and up, then down. Measured on an H100 with benchmarks/tune.py.
_MXFP4 = {
    16: (Tile(16, 64, 128, 4, 4), Tile(16, 128, 128, 4, 4)),
    32: (Tile(32, 64, 128, 4, 4), Tile(32, 128, 128, 4, 4)),
    64: (Tile(64, 64, 128, 4, 3), Tile(64, 128, 128, 4, 3)),
    128: (Tile(128, 64, 128, 4, 2), Tile(128, 128, 128, 4, 2)),
}
_PLAIN = {
    16: (Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 4)),
    32: (Tile(32, 64, 128, 4, 3), Tile(32, 64, 128, 4, 4)),
    64: (Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 4)),
    128: (Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3)),
}
# The tensor cores would cut float32 to TF32, so it is multiplied on the ordinary cores, in small tiles.
_FLOAT32 = Tile(16, 32, 32, 4, 2)
_HOPPER_SHARED_BYTES = 227 * 1024


def choose_tiling(device: torch.device, dtype: torch.dtype, mxfp4: bool, load: float, slots: int, rank: int) -> Tiling:
    """`load` is the mean number of pairs an expert."""
    if device.type != "cuda":
        # The interpreter's cost is by operation, not by element: few, large tiles.
        tile = Tile(16 if load <= 16 else 64, 256, MXFP4_DEPTH)
        return Tiling(tile, tile, Tile(16 if load <= 16 * slots else 64, 128, 256), 64)
    tiling = gpu_tiling(dtype, mxfp4, load, slots, rank)
    if _shared_bytes(device) < _HOPPER_SHARED_BYTES:
        small = Tile(min(tiling.gate_up.pairs, 32), 32, tiling.gate_up.depth, 4, 2)
        return Tiling(small, small, replace(tiling.shrink, depth=64, stages=2), 16)
    return tiling


def gpu_tiling(dtype: torch.dtype, mxfp4: bool, load: float, slots: int, rank: int) -> Tiling:
    if dtype == torch.float32:
        tile = replace(_FLOAT32, depth=MXFP4_DEPTH, outputs=16) if mxfp4 else _FLOAT32
        return Tiling(tile, tile, _FLOAT32, 16)
    gate_up, down = (_MXFP4 if mxfp4 else _PLAIN)[_block_for(load, 128)]
    ranks = min(64, triton.next_power_of_2(max(16, rank)))
    block = _block_for(load / max(1, slots), 64)
    # With few pairs, narrow tiles of ranks make enough programs to fill the card.
    shrink = Tile(block, 16, 256, 4, 4) if load < 8 else Tile(block, ranks, 128, 4, 3)
    return Tiling(gate_up, down, shrink, ranks)


def _block_for(load: float, largest: int) -> int:
    """The smallest block that holds most groups whole, given that their sizes scatter about `load`."""
    return min(largest, triton.next_power_of_2(max(16, int(1.25 * load))))


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)
