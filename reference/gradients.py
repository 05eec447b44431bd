"""The layer's gradients: autograd through the reference, in float64."""

import torch
from torch import Tensor

from moecheck.core.backward import BackwardProblem
from moecheck.reference.experts import layer


@torch.inference_mode(False)
def gradients(b: BackwardProblem) -> dict[str, Tensor]:
    """For each of `b.leaves`. One that the output does not depend on gets zeros."""
    exact = b.with_leaves(lambda leaf: leaf.detach().double().clone().requires_grad_())
    _, found = exact.differentiate(layer)
    return {name: torch.zeros_like(exact.leaves[name]) if each is None else each for name, each in found.items()}
