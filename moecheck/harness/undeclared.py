"""Finding the limits that a target keeps to without declaring them, from the cases that it refuses.

A limit of `Supports` is about one thing alone. So that thing is tried on a plain case that the target accepts, and
is a limit only if the target refuses it there and in several other surroundings. A refusal of a combination, or of
anything that `Supports` cannot say, stays unexplained.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from moecheck.core.case import FIELDS, FLAGS, LISTED, MAX_RANK, MAX_SLOTS, Case, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.errors import InputError
from moecheck.core.formats.fp8 import FP8_FORMATS
from moecheck.core.formulas import FORMULAS
from moecheck.core.resizing import Resizer
from moecheck.core.supports import Supports

Changes = dict[str, Any]

_LISTS = {FIELDS[name].supports: name for name in LISTED}
_WIDEST_MULTIPLE, _MOST_EXPERTS = 256, 1024
_RANKS = (16, 8, 1)
# The ways to use each flag. It is a limit if the target refuses all of them.
_FLAGS: dict[str, list[Changes]] = {
    **{name: [{name: True}] for name in FLAGS},
    "expert_map": [{"local_experts": (0,)}],
    "weight_on_input": [{"weight_on_input": True}, {"weight_on_input": True, "top_k": 1}],
    "shared_expert": [{"shared_intermediate": 32}],
    "shared_gate": [{"shared_gate": True, "shared_intermediate": 32}],
    "fp8_activations": [{"fp8_activations": True, "weight_format": name} for name in FP8_FORMATS],
    "zero_points": [{"zero_points": True, "weight_format": name} for name in ("int4", "int8")],
    "activation_parameters": [
        {"activation": name, "activation_parameters": each.settings[0]}
        for name, each in FORMULAS.items()
        if each.settings
    ],
    "shared_a": [{"shared_a": True, "ranks": (rank,)} for rank in _RANKS],
    "shared_factors": [{"shared_factors": True, "ranks": (rank,)} for rank in _RANKS],
    "sharded_adapters": [{"split": Split(tp=2, sharded_adapters=True), "ranks": (rank,)} for rank in _RANKS],
}


class UndeclaredLimits:
    """`is_refused` says whether the target raises `Unsupported` for a case. It is asked once for each."""

    def __init__(self, supports: Supports, is_refused: Callable[[Case], bool]) -> None:
        self._supports, self._is_refused = supports, functools.cache(is_refused)
        self._found: Changes = {}

    def explaining(self, case: Case) -> Changes:
        """The fields of `Supports` that, declared, would have kept this refused case from the target."""
        case = replace(case, past_limit=False)
        if not self._refusing(case) and self._plain is not None:
            self._found |= self._limits_near(case)
        return self._refusing(case)

    def _refusing(self, case: Case) -> Changes:
        return {name: value for name, value in self._found.items() if self._refuses(case, name, value)}

    def _refuses(self, case: Case, name: str, value: Any) -> bool:
        return replace(self._supports, **{name: value}).refusal(case) is not None

    def _limits_near(self, case: Case) -> Iterator[tuple[str, Any]]:
        unused = unused_fields(case.stage)
        for name, field in _LISTS.items():
            if field not in unused and not self._accepts({field: getattr(case, field)}):
                yield name, tuple(value for value in getattr(self._supports, name) if self._accepts({field: value}))
        grouped = [{"weight_format": case.weight_format, "group_size": size} for size in self._supports.group_sizes]
        if case.storage.has_groups and not self._accepts(
            {"weight_format": case.weight_format, "group_size": case.group_size}
        ):
            if sizes := tuple(way["group_size"] for way in grouped if self._accepts(way)):
                yield "group_sizes", sizes
        for name, ways in _FLAGS.items():
            if self._refuses(case, name, False) and not self._accepts(*ways):
                yield name, False
        for name in ("hidden", "intermediate"):
            if name not in unused and (multiple := self._multiple(name, getattr(case, name))):
                yield f"{name}_multiple", multiple

        def with_slots(slots: int) -> bool:
            return self._accepts(*({"ranks": (rank,) * slots} for rank in _RANKS))

        def with_experts(experts: int) -> bool:
            return self._accepts({"experts": experts, "top_k": min(2, experts)}, {"experts": experts, "top_k": 1})

        if case.slots and not with_slots(case.slots):
            yield "max_slots", _largest(with_slots, MAX_SLOTS)
        if case.slots and (rank := self._most(lambda r: self._accepts({"ranks": (r,)}), case.rank, MAX_RANK)):
            yield "max_rank", rank
        if experts := self._most(with_experts, case.experts, _MOST_EXPERTS):
            yield "max_experts", experts

    def _most(self, accepts: Callable[[int], bool], size: int, largest: int) -> int:
        return 0 if accepts(min(size, largest)) else _largest(accepts, largest)

    def _multiple(self, name: str, size: int) -> int:
        """The power of two that a width must be a multiple of, if `size` is refused for that; else 0."""
        if self._accepts({name: min(size, _WIDEST_MULTIPLE + size % _WIDEST_MULTIPLE)}):
            return 0
        steps = [2**n for n in range(_WIDEST_MULTIPLE.bit_length())]
        step = next((step for step in steps if self._accepts({name: _WIDEST_MULTIPLE + step})), 0)
        # A target that wants powers of two would take the half.
        return step if step > 1 and self._accepts({name: 3 * step}) and not self._accepts({name: step // 2}) else 0

    def _accepts(self, *ways: Changes) -> bool:
        """In any of those ways, and in any surroundings. Sizes that a way does not name are raised as it needs."""
        for around, way in itertools.product(self._surroundings, ways):
            if (case := self._case(self._plain, around | way)) and not self._is_refused(case):
                if all(getattr(case, name) == way[name] for name in ("hidden", "intermediate") if name in way):
                    return True
        return False

    @functools.cached_property
    def _surroundings(self) -> Sequence[Changes]:
        lists = ("dtypes", "weight_formats", "activations")
        others = [{_LISTS[name]: value} for name in lists for value in getattr(self._supports, name)]
        return [{}, {"tokens": 1}, {"tokens": 33}, *others]

    @functools.cached_property
    def _plain(self) -> Case | None:
        """A small case with no feature, which the target accepts."""
        supports = self._supports
        start = Case(4, 1, 1, 1, 1, ranks=(_RANKS[0],) * (supports.stage == "lora"), indices=supports.indices[0])
        kinds = itertools.product(supports.dtypes, supports.weight_formats, supports.activations)
        for (dtype, weights, activation), width, experts in itertools.product(kinds, (32, _WIDEST_MULTIPLE), (8, 2)):
            changes: Changes = {"dtype": dtype, "weight_format": weights, "activation": activation}
            changes |= {
                "input_quantization": supports.input_quantizations[0],
                "router": supports.routers[0],
                "hidden": width,
                "intermediate": width,
                "experts": experts,
                "top_k": experts // 4 or 1,
            }
            if (case := self._case(start.at_stage(supports.stage), changes)) and not self._is_refused(case):
                return case
        return None

    def _case(self, start: Case | None, changes: Changes) -> Case | None:
        assert start is not None
        unused = unused_fields(start.stage)
        with contextlib.suppress(InputError):
            case = Resizer(self._supports).suited(start, {n: v for n, v in changes.items() if n not in unused})
            return None if self._supports.refusal(case) else case
        return None


def _largest(accepts: Callable[[int], bool], most: int) -> int:
    """The largest size that is accepted. Powers of two come first, since some targets take no others."""
    power = next((2**n for n in reversed(range(most.bit_length())) if accepts(2**n)), 0)
    if power in (0, most):
        return power
    return power + bisect.bisect_left(range(power + 1, 2 * power), True, key=lambda size: not accepts(size))
