"""The kernels of the built-in layer, called as a block and in the masked layout."""

from dataclasses import replace

from torch import Tensor

from moecheck import optimized
from moecheck.core.block import BlockProblem
from moecheck.core.masked import MaskedProblem
from moecheck.core.router import Router
from moecheck.core.target import PreparedTarget
from moecheck.optimized import MoELayer, cards

_SHARED_GATE = Router(1, "sigmoid", renormalize=False)


class Block:
    """The router's kernel and then the layer's. The shared expert's gate is a router with one expert."""

    def __init__(self, p: BlockProblem) -> None:
        self._routed = MoELayer(replace(p.unrouted(), shared=None))
        self._shared = MoELayer(shared) if (shared := p.shared_layer()) else None

    def set_adapters(self, p: BlockProblem) -> None:
        self._routed.set_adapters(replace(p.unrouted(), shared=None))

    def __call__(self, p: BlockProblem) -> Tensor:
        out, gates = self._routed(p.routed(*optimized.route(**vars(p.routing)))), None
        if p.shared_gate is not None:
            gates = optimized.route(_SHARED_GATE, (p.x.float() * p.shared_gate.float()).sum(1, keepdim=True))[1]
        shared = p.shared_layer(gates)
        return out + self._shared(shared) if self._shared and shared else out


class Masked:
    """Every row is a token with one expert, or with none."""

    def __init__(self, p: MaskedProblem) -> None:
        self._layer = MoELayer(p.as_layer())

    def set_adapters(self, p: MaskedProblem) -> None:
        self._layer.set_adapters(p.as_layer())

    def __call__(self, p: MaskedProblem) -> Tensor:
        return self._layer(p.as_layer()).view(p.x.shape)


_SUPPORTS, _PRECISION = optimized.supports(cards.current()), optimized.TARGET.precision
_WITH_A_SUM = replace(_PRECISION, rounds={*_PRECISION.rounds, "weighted", "partial_sum"})
BLOCK = PreparedTarget(Block, _SUPPORTS, _WITH_A_SUM, deterministic=True, stage="block")
MASKED = PreparedTarget(Masked, _SUPPORTS, _PRECISION, deterministic=True, stage="masked")
