"""Changing a case, with whatever else the change needs for the case to stay valid and to suit a target."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

from moecheck.core.case import Case, size_step, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports

# What may be changed beside, where a target excludes a case as it is.
_REPAIRS: tuple[dict[str, Any], ...] = ({"fp8_activations": True}, {"shared_a": True}, {"ranks": (1,)}, {"top_k": 1})


@dataclass(frozen=True)
class Resizer:
    """It leaves alone what is pinned."""

    supports: Supports = field(default_factory=Supports)
    pins: Pins = field(default_factory=Pins)

    def aligned(self, case: Case, changes: dict[str, Any]) -> Case:
        """`case` with those changes, and its free sizes raised to the multiples that they then need."""
        now = vars(case) | changes
        split = now["split"] or Split()
        tp, supports = max(now["tp_size"], split.tp), self.supports
        inner = math.lcm(size_step(now["weight_format"], tp), tp * supports.intermediate_multiple)
        sharded = split.tp if split.sharded_adapters else 1
        outer = math.lcm(size_step(now["weight_format"], 1), supports.hidden_multiple, sharded)
        for name, step in (("hidden", outer), ("intermediate", inner), ("shared_intermediate", inner)):
            if name not in self.pins.fields and name not in unused_fields(now["stage"]):
                now[name] += -now[name] % step
        if split.sharded_adapters and self.pins.rank is None:
            now["ranks"] = tuple(rank + -rank % sharded * (rank == max(now["ranks"])) for rank in now["ranks"])
        return Case(**now)

    def suited(self, case: Case, changes: dict[str, Any]) -> Case:
        """The same, and if the target excludes that, with one more change that gets round it. It may still refuse."""
        case = self.aligned(case, changes)
        if not self.supports.excludes or not self.supports.refusal(case):
            return case
        for repair in _REPAIRS:
            with contextlib.suppress(InputError):
                mended = case if "ranks" in repair and case.ranks else replace(case, **repair)
                if not self.supports.refusal(mended) and self.pins.hold_for(mended):
                    return mended
        return case
