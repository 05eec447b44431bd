"""Two other ways to call the layer: from logits, and in the masked layout."""

import torch
from torch import Tensor

from moecheck.core.block import BlockProblem
from moecheck.core.masked import MaskedProblem
from moecheck.reference.experts import layer
from moecheck.reference.routing import route


def block(p: BlockProblem) -> Tensor:
    """[T, H] in float64, for one of the routings that ties allow."""
    out = layer(p.routed(*route(**vars(p.routing))))
    gates = None if p.shared_gate is None else torch.sigmoid(p.x.double() @ p.shared_gate.double())[:, None]
    if (shared := p.shared_layer(gates)) is not None:
        out += layer(shared)
    return out if p.padding is None else out.masked_fill(p.padding[:, None], 0)


def masked_experts(p: MaskedProblem) -> Tensor:
    """[E_local, M, H] in float64, with zeros for padding."""
    out = torch.zeros_like(p.x, dtype=torch.float64)
    out[~p.padding] = layer(p.valid_rows())
    return out
