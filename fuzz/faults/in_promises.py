"""Layers that have tactics or promise batch invariance, and faults that only those checks can show."""

import torch
from torch import Tensor

from moecheck.core.problem import Problem
from moecheck.core.target import PreparedTarget
from moecheck.fuzz.faults.model import Batch, Model

_TILES = {f"tile-{rows}": {"rows": rows} for rows in (16, 64, 128)}
_SMALL_BATCH = 16


class Tiled(Model):
    """Writes its output in tiles of so many tokens."""

    def __init__(self, p: Problem, rows: int = 16) -> None:
        super().__init__(p)
        self.rows = rows

    def __call__(self, p: Problem) -> Tensor:
        results, out = super().__call__(p), torch.empty_like(p.x)
        for first in range(0, self.tiles(p.tokens) * self.rows, self.rows):
            out[first : first + self.rows] = self.tile(results[first : first + self.rows])
        return out

    def tiles(self, tokens: int) -> int:
        return -(-tokens // self.rows)

    def tile(self, results: Tensor) -> Tensor:
        return results


class OneTacticGivesNan(Tiled):
    """The largest tile masks its unused rows by multiplying them with zero, whatever they hold (FlashInfer 4486)."""

    def tile(self, results: Tensor) -> Tensor:
        unused = results.new_empty(self.rows - len(results), results.shape[1])
        return results + (0 * unused).sum(0) if self.rows == 128 else results


class OneTacticLeavesOutputUnwritten(Tiled):
    """Tiles of 64 run in pairs, and an odd last one after the first is never launched (FlashInfer 4569)."""

    def tiles(self, tokens: int) -> int:
        count = super().tiles(tokens)
        return count // 2 * 2 if self.rows == 64 and count > 1 else count


class Invariant(Model):
    """Each step is worked out in float64 and then rounded, so that torch's choice of a kernel does not show."""

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        return super().matmul(v.double(), w.double()).float()

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().activate(gate.double(), up.double()).float()

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return super().combine(weighted.double(), batch).float()


class BitsDependOnTheBatch(Invariant):
    """A small batch splits K in two to fill the card, and adds the halves in float32 (vLLM 57016)."""

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        whole, half = super().matmul, v.shape[1] // 2
        if self.p.tokens > _SMALL_BATCH:
            return whole(v, w)
        return whole(v[:, :half], w[:, :, :half]) + whole(v[:, half:], w[:, :, half:])


def _with_tactics(layer: type[Tiled]) -> PreparedTarget:
    return PreparedTarget(layer, layer.supports, deterministic=True, memory=layer.memory, tactics=_TILES)


def _promising(layer: type[Invariant]) -> PreparedTarget:
    return PreparedTarget(layer, layer.supports, deterministic=True, memory=layer.memory, batch_invariant=True)


TILED, ONE_TACTIC_GIVES_NAN = _with_tactics(Tiled), _with_tactics(OneTacticGivesNan)
ONE_TACTIC_LEAVES_OUTPUT_UNWRITTEN = _with_tactics(OneTacticLeavesOutputUnwritten)
INVARIANT, BITS_DEPEND_ON_THE_BATCH = _promising(Invariant), _promising(BitsDependOnTheBatch)
