"""Changing a case, with whatever else the change needs for the case to stay valid and to suit a target."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from moecheck.core.case import DEFAULTS, FIELDS, Case, size_step, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.errors import InputError
from moecheck.core.formats import find_format
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports

_USUAL_RANK = 8
# What may be changed beside, where a target excludes a case as it is.
_REPAIRS: tuple[dict[str, Any], ...] = (
    {"fp8_activations": True},
    {"shared_a": True},
    {"equal_global_scales": True},
    {"ranks": (1,)},
    {"top_k": 1},
)


@dataclass(frozen=True)
class Resizer:
    """It leaves alone what is pinned."""

    supports: Supports = field(default_factory=Supports)
    pins: Pins = field(default_factory=Pins)

    def aligned(self, case: Case, changes: dict[str, Any]) -> Case:
        """`case` with those changes, and its free sizes raised to the multiples that they then need."""
        now = vars(case) | changes
        now |= {name: value for name, value in self._dependents(case, now).items() if name not in changes}
        if self.supports.one_adapter and "ranks" not in unused_fields(now["stage"]):
            rank = max(now["ranks"], default=self.pins.rank or min(_USUAL_RANK, self.supports.max_rank or _USUAL_RANK))
            now |= {"ranks": (rank,), "disabled": (), "assignment": "single"}
        group, inputs = now["group_size"] or 1, now["input_quantization"]
        split = now["split"] or Split()
        tp, supports = max(now["tp_size"], split.tp), self.supports
        inner = math.lcm(size_step(now["weight_format"], tp, group, inputs), tp * supports.intermediate_multiple)
        sharded = split.tp if split.sharded_adapters else 1
        outer = math.lcm(size_step(now["weight_format"], 1, group, inputs), supports.hidden_multiple, sharded)
        for name, step, shards in (
            ("hidden", outer, 1),
            ("intermediate", inner, tp),
            ("shared_intermediate", inner, tp),
        ):
            if now[name] and name not in self.pins.fields and name not in unused_fields(now["stage"]):
                listed = (width * shards for width in supports.widths if width * shards % step == 0)
                now[name] = next((size for size in listed if size >= now[name]), now[name] + -now[name] % step)
        if split.sharded_adapters and self.pins.rank is None:
            now["ranks"] = tuple(rank + -rank % sharded * (rank == max(now["ranks"])) for rank in now["ranks"])
        return Case(**now)

    def _dependents(self, case: Case, now: dict[str, Any]) -> dict[str, Any]:
        """The settings of a weight format or an activation do not outlive it."""
        found: dict[str, Any] = {}
        if not find_format(now["weight_format"]).has_groups:
            found |= {name: DEFAULTS[name] for name in ("group_size", "zero_points")}
        elif not case.storage.has_groups and now["group_size"] not in self.supports.group_sizes:
            found["group_size"] = self.supports.group_sizes[0]
        if not find_format(now["weight_format"]).has_global_scales:
            found["equal_global_scales"] = False
        if now["activation"] != case.activation:
            found["activation_parameters"] = ()
        return found

    def suited(self, case: Case, changes: dict[str, Any]) -> Case:
        """The same, and if the target excludes that, with one more change that gets round it. It may still refuse."""
        case = self.aligned(case, changes)
        if not self.supports.excludes or not self.supports.refusal(case):
            return case
        # Quantized weights and quantized inputs mostly go together.
        partners = (
            ("input_quantization", self.supports.input_quantizations),
            ("weight_format", self.supports.weight_formats),
        )
        others: list[dict[str, Any]] = [
            {name: value} for name, values in partners if name not in changes for value in values
        ]
        if not changes.keys() & {"weight_format", "group_size"}:
            grouped = (name for name in self.supports.weight_formats if find_format(name).has_groups)
            others += [{"weight_format": name, "group_size": g} for name in grouped for g in self.supports.group_sizes]
        if case.stage == "align" and "block_size" not in changes:
            sizes = FIELDS["block_size"].draws
            others += [{"block_size": size} | slots for slots in ({}, {"ranks": (1,)}) for size in sizes]
        for repair in (*_REPAIRS, *others):
            with contextlib.suppress(InputError):
                mended = case if "ranks" in repair and case.ranks else self.aligned(case, repair)
                if not self.supports.refusal(mended) and self.pins.hold_for(mended):
                    return mended
        return case
