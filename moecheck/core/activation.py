"""The gated activations, as formulas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.case import ACTIVATIONS
from moecheck.core.errors import InputError


@dataclass(frozen=True)
class Activation:
    """A callable `(gate, up) -> hidden`. `alpha` and `limit` matter only to gpt-oss's `swiglu_oai`."""

    name: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {self.name!r}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.name == "silu":
            return torch.nn.functional.silu(gate) * up
        if self.name == "gelu":
            return torch.nn.functional.gelu(gate) * up
        gate = gate.clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(self.alpha * gate))
