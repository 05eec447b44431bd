"""A whole model's log-probabilities beside those of transformers. They show what no MoE layer's verdict can."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.engines import transformers
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts, moe_layers


@dataclass(frozen=True)
class Distances:
    """Mean absolute differences from float32 transformers, in nats for each token of the prompts."""

    adapter: str  # empty for none
    engine: float
    noise: float  # that of bfloat16 transformers
    effect: float  # that of leaving the adapter out


def needed_bytes(checkpoint: str) -> int:
    """About what the model takes in float32: its experts, and half as much again for the rest and for loading."""
    files = Checkpoint(checkpoint)
    layers = moe_layers(files)
    case = StoredExperts.find(files, layers[0]).case(1)
    return 6 * len(layers) * (2 + case.gated) * case.experts * case.hidden * case.intermediate


def distances(
    theirs: Sequence[Tensor], checkpoint: str, adapters: Sequence[str], prompts: Sequence[Sequence[int]]
) -> list[Distances]:
    """`theirs` are the engine's, with no adapter and then with each. The two other models run in turn, on the CPU."""
    exact, rounded = (
        transformers.log_probs(transformers.load(checkpoint, adapters, dtype, torch.device("cpu"), None), prompts)
        for dtype in (torch.float32, torch.bfloat16)
    )

    def distance(values: Tensor, number: int) -> float:
        return float((values - exact[number]).abs().mean())

    return [
        Distances(name, distance(theirs[number], number), distance(rounded[number], number), distance(exact[0], number))
        for number, name in enumerate(("", *adapters))
    ]
