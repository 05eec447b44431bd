"""What is taken from an engine for one call of a layer's experts, and what is found out about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from moecheck.core.precision import Precision
from moecheck.core.problem import Projection

# From some experts and an adapter (−1 for none) to the engine's own gate, up and down, with that adapter merged in.
HeldWeights = Callable[[Sequence[int], int], dict[str, Projection]]


@dataclass(frozen=True, eq=False)
class EngineCall:
    layer: int
    back_end: str
    precision: Precision
    x: Tensor  # [T, H]
    topk_ids: Tensor  # [T, k]
    topk_weights: Tensor
    adapters: Tensor  # [T]: which of the user's adapters each token is meant to get, or −1
    output: Tensor  # [T, H]
    held: HeldWeights | None = None  # only to tell the loader from the kernel, and valid only during the call


@dataclass(frozen=True)
class CallResult:
    layer: int
    status: Literal["pass", "fail", "inconclusive", "skip"]
    reason: str = ""
    back_end: str = ""
    side: Literal["loader", "kernel", "both", ""] = ""  # at fault; empty if that cannot be told
    adapters: tuple[str, ...] = ()  # the folders of those that the judged tokens have
    tokens: int = 0  # of the call
    judged_tokens: int = 0
    budget_used: float | None = None
    file: Path | None = None  # the failing call, cut down

    def __bool__(self) -> bool:
        return self.status == "pass"
