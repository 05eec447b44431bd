"""A description of how a model picks experts from router logits, and the routers that cases have."""

from dataclasses import dataclass
from typing import Any, Literal

from moecheck.core.errors import InputError

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]
SCORES: tuple[Score, ...] = ("softmax", "sigmoid", "sqrt_softplus")


@dataclass(frozen=True)
class Router:
    """Score the logits, take the `top_k` best, optionally divide their scores by their sum plus `eps`, and scale them.

    "Top-k, then softmax" equals "softmax, top-k, renormalise", so both are the default here. Likewise "top-k, then
    sigmoid" is a sigmoid score without a bias. With `groups`, only experts of the `top_groups` best groups compete; a
    group counts as the sum of its two best experts. The tensors that a router may have are those of `RouteProblem`.
    """

    top_k: int
    score: Score = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    eps: float = 0.0

    def check(self, experts: int, has_bias: bool) -> None:
        """Raise unless this router can choose among `experts` experts."""
        if self.score not in SCORES:
            raise InputError(f"score must be one of {', '.join(SCORES)}; got {self.score!r}")
        if not 1 <= self.top_groups <= self.groups or experts % self.groups:
            raise InputError(f"cannot take {self.top_groups} of {self.groups} groups of {experts} experts")
        if self.groups > 1 and experts < 2 * self.groups:
            raise InputError("a group is scored by its two best experts, so it needs at least two")
        if not 1 <= self.top_k <= experts // self.groups * self.top_groups:
            raise InputError(f"top_k = {self.top_k} cannot be met by the experts that compete")
        if self.score == "softmax" and (has_bias or self.groups > 1):
            raise InputError("groups and a selection bias go with score='sigmoid' or 'sqrt_softplus'")
        if not 0 <= self.eps < 1 or (self.eps and not self.renormalize):
            raise InputError(f"eps goes with renormalize, and must be at least 0 and under 1; got {self.eps!r}")


@dataclass(frozen=True)
class RouterKind:
    """A value of `Case.router`."""

    settings: dict[str, Any]  # of `Router`
    has_bias: bool = False
    has_groups: bool = False
    has_expert_scales: bool = False
    is_hashed: bool = False


_DEEPSEEK_V3 = {"score": "sigmoid", "scale": 2.5}
_DEEPSEEK_V4 = {"score": "sqrt_softplus", "scale": 1.5, "eps": 1e-20}
ROUTERS = {
    "softmax": RouterKind({}),
    "softmax-raw": RouterKind({"renormalize": False}),
    "sigmoid": RouterKind(_DEEPSEEK_V3, has_bias=True),
    "sigmoid-grouped": RouterKind(_DEEPSEEK_V3, has_bias=True, has_groups=True),
    "softmax-scaled": RouterKind({}, has_expert_scales=True),
    "sigmoid-raw": RouterKind(_DEEPSEEK_V3 | {"renormalize": False}, has_bias=True),
    "sigmoid-unbiased": RouterKind({"score": "sigmoid"}),
    "sigmoid-unbiased-raw": RouterKind({"score": "sigmoid", "renormalize": False}),
    "sigmoid-eps": RouterKind({"score": "sigmoid", "eps": 1e-20}, has_bias=True),
    "sqrt-softplus": RouterKind(_DEEPSEEK_V4, has_bias=True),
    "hash": RouterKind(_DEEPSEEK_V4, is_hashed=True),
}
DEFAULT_ROUTERS = ("softmax", "softmax-raw", "sigmoid", "sigmoid-grouped")
