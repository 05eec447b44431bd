"""What the oracle answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor


@dataclass(frozen=True)
class Verdict:
    """True only for a pass: `assert verdict` does not let an inconclusive one through."""

    status: Literal["pass", "fail", "inconclusive"]
    reason: str = ""
    test: str = ""  # which test rejected the output
    tokens: tuple[int, ...] = ()  # the tokens that are wrong
    cause: str = ""  # a short name for what went wrong, the same for failures that look alike
    max_z: float | None = None  # the largest error of an element, in units of its σ
    rms_z: float | None = None
    budget_used: float | None = None  # the largest statistic over its limit; above 1 fails
    sampled: int | None = None  # how many tokens were judged, if not all
    adapter_effects: tuple[float | None, ...] = ()  # of a pass: the rms of each slot's term over σ, if it had tokens
    # For reports; docs/reports.md describes them.
    accuracy: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    profile: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    digest: str | None = field(default=None, repr=False, compare=False)
    explanation: str = field(default="", repr=False, compare=False)  # the part of `reason` that says why
    # If no formula explains a failure but a looser contract would cover it: that contract, and the error over σ.
    looser_contract: str = field(default="", repr=False, compare=False)
    residual: Any = field(default=None, repr=False, compare=False)
    code: str = field(default="", repr=False, compare=False)  # why it is inconclusive, where `reason` also says on what
    output: str = field(default="", repr=False, compare=False)  # the name of the wrong one, if there are several

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else self.status


def wrong_form(output: Any, like: Tensor) -> Verdict | None:
    """A failure, unless `output` is a tensor of the kind of `like`."""
    if not isinstance(output, Tensor):
        return Verdict("fail", f"The target returned {type(output).__name__}, not a tensor.", "form", cause="form")
    for name in ("shape", "dtype", "device", "layout"):
        if (got := getattr(output, name)) != (wanted := getattr(like, name)):
            return Verdict("fail", f"The output's {name} is {got}; it must be {wanted}.", "form", cause="form")
    return None


def name_indices(indices: Sequence[int], most: int = 8) -> str:
    """Ascending indices as `0-3, 7, 9`, cut short after `most` runs."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        elif len(runs) == most:
            return name_indices([i for i in indices if i < index], most) + ", …"
        else:
            runs.append([index, index])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
