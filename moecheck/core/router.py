"""A description of how a model picks experts from router logits."""

from dataclasses import dataclass
from typing import Literal

from moecheck.core.errors import InputError


@dataclass(frozen=True)
class Router:
    """Score the logits, take the `top_k` best, optionally renormalise their scores, and scale them.

    "Top-k, then softmax" equals "softmax, top-k, renormalise", so both are the default here. With `groups`,
    only experts of the `top_groups` best groups compete; a group counts as the sum of its two best experts.
    """

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def check(self, experts: int, has_bias: bool) -> None:
        """Raise unless this router can choose among `experts` experts."""
        if self.score not in ("softmax", "sigmoid"):
            raise InputError(f"score must be softmax or sigmoid; got {self.score!r}")
        if not 1 <= self.top_groups <= self.groups or experts % self.groups:
            raise InputError(f"cannot take {self.top_groups} of {self.groups} groups of {experts} experts")
        if self.groups > 1 and experts < 2 * self.groups:
            raise InputError("a group is scored by its two best experts, so it needs at least two")
        if not 1 <= self.top_k <= experts // self.groups * self.top_groups:
            raise InputError(f"top_k = {self.top_k} cannot be met by the experts that compete")
        if self.score == "softmax" and (has_bias or self.groups > 1):
            raise InputError("groups and a selection bias go with score='sigmoid'")
