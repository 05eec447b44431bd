"""Conditions on a case, as ledgers and a target's exclusions state them, such as `{"tokens": {"min": 17}}`."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from moecheck.core.case import BACKWARD_FLAGS, FIELDS, FLAGS, Case
from moecheck.core.case_parts import Split
from moecheck.core.errors import InputError
from moecheck.core.formats.base import WHOLE_ROW

Condition = dict[str, Any]

_SIZES = tuple(name for name, each in FIELDS.items() if each.is_size)
_KINDS = tuple(name for name, each in FIELDS.items() if each.choices)
_DERIVED = ("local_rank", "local_intermediate", "either_width", "elements", "pairs")
_NUMBERS = (*_SIZES, "slots", "rank", "ep", "tp", *_DERIVED)
_OF_RANKS = ("expert_map", "empty_rank", "sharded_adapters", "processes")
_OF_CALLS = ("relations", "further_calls", "empty_call")
_DERIVED_FLAGS = ("disabled_slot", "shifted_logits", "other_parameters", "unequal_global_scales", "one_group")
_FLAGS = (*FLAGS, *BACKWARD_FLAGS, *_OF_CALLS, *_OF_RANKS, *_DERIVED_FLAGS)
_BOUNDS = ("min", "max", "multiple_of", "not_multiple_of")


def holds(condition: Mapping[str, Any], case: Case) -> bool:
    return all(_meets(fact(case, name), wanted) for name, wanted in condition.items())


def check_condition(condition: Mapping[str, Any], name: str, owner: str) -> None:
    """Raise unless it is well formed. It goes by `name` in `owner`."""
    only_known(condition, (*_NUMBERS, *_KINDS, *_FLAGS), f"{name} of {owner}")
    for key, wanted in condition.items():
        _check_one(key, wanted, f"{name}.{key} of {owner}")


def fact(case: Case, name: str) -> Any:
    if name in FIELDS:
        return getattr(case, name)
    split = case.split or Split()
    if name in ("ep", "sharded_adapters"):
        return getattr(split, name)
    if name == "empty_rank":
        return case.local_experts == () or len(set(split.owners) or range(case.experts)) < split.ep
    if name == "either_width":  # it is no multiple of a number if H or I is none
        return math.gcd(case.hidden, case.intermediate)
    if name == "processes":
        return split.transport != "in-turn"
    if name == "further_calls":
        return case.relations or bool(case.calls)
    if name == "empty_call":
        return 0 in (case.tokens, *case.calls)
    if name == "disabled_slot":
        return bool(case.disabled)
    if name == "shifted_logits":
        return case.logit_shift != 0
    if name == "other_parameters":
        return bool(case.activation_parameters)
    if name == "unequal_global_scales":  # a checkpoint's are not known from its case
        is_generated = case.source is None and case.saved_call is None
        return is_generated and case.gated and case.storage.has_global_scales and not case.equal_global_scales
    if name == "one_group":  # of a row of gate and up, or of down
        narrowest = min(case.hidden, case.intermediate // case.tp)
        return case.storage.has_groups and (case.group_size == WHOLE_ROW or case.group_size >= narrowest)
    if name == "pairs":
        return case.tokens * case.top_k
    if name == "local_intermediate":
        return case.intermediate // case.tp
    if name == "elements":  # of the largest tensor that passes between the stages
        return max((case.tokens, *case.calls)) * case.top_k * max(case.hidden, (1 + case.gated) * case.intermediate)
    if name == "local_rank":
        return case.rank // (split.tp if split.sharded_adapters else 1)
    return getattr(case, "has_expert_map" if name == "expert_map" else name)


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        in_range = wanted.get("min", value) <= value <= wanted.get("max", value)
        has_tail = "not_multiple_of" not in wanted or value % wanted["not_multiple_of"] != 0
        return in_range and has_tail and value % wanted.get("multiple_of", 1) == 0
    return value in wanted if isinstance(wanted, list | tuple) else value == wanted


def _check_one(name: str, wanted: Any, where: str) -> None:
    values = wanted if isinstance(wanted, list | tuple) else [wanted]
    if name in _NUMBERS and isinstance(wanted, dict):
        only_known(wanted, _BOUNDS, where)
        values = list(wanted.values())
    if name in _NUMBERS:
        least = WHOLE_ROW if name == "group_size" else 0
        valid, expected = all(type(v) is int and least <= v <= 2**40 for v in values), "whole numbers up to 2⁴⁰"
    elif name in _FLAGS:
        valid, expected = all(isinstance(v, bool) for v in values), "true or false"
    else:
        valid, expected = all(map(FIELDS[name].takes, values)), ", ".join(FIELDS[name].choices)
    if not values or not valid:
        raise InputError(f"{where} takes {expected}; got {wanted!r:.60}")
    if isinstance(wanted, dict):
        if wanted.get("min", WHOLE_ROW) > wanted.get("max", 2**40) or 0 in (wanted.get(key) for key in _BOUNDS[2:]):
            raise InputError(f"{where} can never be met: {wanted}")


def only_known(table: Mapping[str, Any], keys: tuple[str, ...], where: str) -> None:
    for key in (key for key in table if key not in keys):
        close = difflib.get_close_matches(str(key)[:100], keys, 1)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(keys)}"
        raise InputError(f"{where} has an unknown field {key!r:.60}; {hint}")
