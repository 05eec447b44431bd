"""The activations, as formulas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.case import ALL_ACTIVATIONS
from moecheck.core.errors import InputError


@dataclass(frozen=True)
class Activation:
    """A callable `(gate, up) -> hidden`. `alpha` and `limit` matter only to gpt-oss's `swiglu_oai`."""

    name: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        if self.name not in ALL_ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(ALL_ACTIVATIONS)}; got {self.name!r}")

    @property
    def gated(self) -> bool:
        return not self.name.endswith("_no_mul")

    @property
    def curve(self) -> str:
        return self.name.removesuffix("_no_mul")

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """An ungated expert has no gate, and its curve is applied to `up`."""
        if gate is None or not self.gated:
            return self.gating(up, torch.ones_like(up))
        return self.gating(gate, up)

    def gating(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.curve == "silu":
            return torch.nn.functional.silu(gate) * up
        if self.curve == "gelu":
            return torch.nn.functional.gelu(gate) * up
        if self.curve == "relu2":
            return gate.relu().square() * up
        gate = gate.clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(self.alpha * gate))
