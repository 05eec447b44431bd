"""The conditions of a finding in words, such as "fails only with adapters, in float16"."""

from collections.abc import Sequence
from typing import Any

from moecheck.core.case import FIELDS

_MOST_ALTERNATIVES = 2
# Of facts that are no fields of `Case`, which declare their own words.
_FEATURES = {
    "disabled_slot": "a disabled slot",
    "shared_intermediate": "a shared expert",
    "further_calls": "further calls on one layer",
    "shifted_logits": "shifted logits",
    "other_parameters": "other parameters of the activation",
    "expert_map": "an expert map",
    "empty_rank": "a rank without experts",
    "sharded_adapters": "fully sharded adapters",
    "processes": "ranks as processes",
    "tp": "tensor parallelism",
}
_SIZES = {"either_width": "H or I", "slots": "L", "rank": "LoRA rank"}


def in_words(alternatives: Sequence[dict[str, Any]]) -> str:
    """Every case of the finding meets one of the `alternatives`. Past a few, only what they share is said."""
    if not alternatives or not all(alternatives):
        return ""
    shared = {name: wanted for name in alternatives[0] if (wanted := _in_all(name, alternatives)) is not None}
    rests = [{name: wanted for name, wanted in each.items() if shared.get(name) != wanted} for each in alternatives]
    if 1 < len(alternatives) <= _MOST_ALTERNATIVES and all(rests):
        equal = {name: wanted for name, wanted in shared.items() if not any(name in rest for rest in rests)}
        either = " or ".join(_phrases(rest, " and ") for rest in rests)
        return f"fails only {_phrases(equal)}, and {either}" if equal else f"fails only {either}"
    return f"fails only {_phrases(shared)}" if shared else ""


def _in_all(name: str, alternatives: Sequence[dict[str, Any]]) -> Any:
    """The least that they all demand of that fact, or None."""
    demands: list[Any] = [each.get(name) for each in alternatives]
    if any(each is None for each in demands):
        return None
    if all(isinstance(each, list) for each in demands):
        return list(dict.fromkeys(value for each in demands for value in each))
    if all(isinstance(each, dict) for each in demands):
        loosest = {"min": min, "max": max, "not_multiple_of": max}
        keys = [key for key in loosest if all(key in each for each in demands)]
        return {key: loosest[key](each[key] for each in demands) for key in keys} or None
    return demands[0] if all(each == demands[0] for each in demands) else None


def _phrases(condition: dict[str, Any], between: str = ", ") -> str:
    return between.join(_phrase(name, wanted) for name, wanted in condition.items())


def _phrase(name: str, wanted: Any) -> str:
    if name in _FEATURES:
        return f"with {_FEATURES[name]}"
    if name in FIELDS and not FIELDS[name].is_size:
        return FIELDS[name].words if FIELDS[name].is_flag else FIELDS[name].words.format(" or ".join(wanted))
    if name == "slots" and "max" not in wanted:
        return "with adapters" if wanted["min"] == 1 else f"with {wanted['min']} or more adapter slots"
    size, low, high = _SIZES.get(name) or FIELDS[name].words, wanted.get("min"), wanted.get("max")
    if "not_multiple_of" in wanted:
        return f"where {size} is no multiple of {wanted['not_multiple_of']}"
    if high is None:
        return f"with {size} ≥ {low:,}"
    if low == high or high <= 0:
        return f"with {size} = {high:,}"
    return f"with {size} ≤ {high:,}" if low is None else f"with {low:,} ≤ {size} ≤ {high:,}"
