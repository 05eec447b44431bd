"""What sets a failing case apart from passing ones, as a condition in the form that ledgers have.

Each part of the condition rests on a case that differs in that part alone, and passes.
"""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moecheck.core.case import FIELDS, FLAGS, Case
from moecheck.core.case_parts import Split
from moecheck.core.conditions import Condition, fact, holds
from moecheck.fuzz.diagnosing import ROOMY_EXPERTS, ROOMY_RANK, ROOMY_TOKENS
from moecheck.fuzz.neighbours import Neighbours
from moecheck.fuzz.shrinking import Changes, with_experts, with_slots
from moecheck.records.result import Result

_AMPLE = {"tokens": ROOMY_TOKENS, "experts": ROOMY_EXPERTS, "top_k": 2, "slots": 0, "rank": ROOMY_RANK}
_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
_MOST_DRAWS = 8
_NEAR_THE_NOISE = 4  # times the budget. Below it, sizes decide whether an error is seen, and not whether it is there
_PLAIN = Case(1, 32, 32, 1, 1)
_KINDS = tuple(name for name, each in FIELDS.items() if each.choices and each.role != "data")
_OF_THE_INPUTS = tuple(name for name, each in FIELDS.items() if each.role == "data")


def separating_condition(shrunk: Result, roomy: Case, neighbours: Neighbours) -> Condition:
    """`roomy` is the shrunk case grown again, as far as it still fails."""
    case = shrunk.case
    is_faint = (shrunk.budget_used or _NEAR_THE_NOISE) < _NEAR_THE_NOISE
    # A bug that needs certain values spares a lone token by luck, and a neighbour's pass would then mean nothing.
    more_tokens = {"tokens": max(case.tokens, ROOMY_TOKENS)}
    steady = neighbours.changed(case, more_tokens) if neighbours.fails(case, more_tokens) else None
    steady = steady or case
    condition = dict(_features(roomy if is_faint else steady, neighbours))
    if not is_faint:
        condition |= _sizes(case, roomy, neighbours)
        condition |= _tails(steady, neighbours)
    for name in _KINDS if is_faint else (*_KINDS, *_OF_THE_INPUTS):
        # Inputs go by the roomy case, where no single token's luck decides. A faint error needs its room too.
        condition |= _kind(name, roomy if is_faint or name in _OF_THE_INPUTS else steady, neighbours)
    return met_by(condition, case)


def met_by(condition: Condition, case: Case) -> Condition:
    """The parts of it that hold for `case`."""
    return {name: wanted for name, wanted in condition.items() if holds({name: wanted}, case)}


def kinds_in(condition: Condition) -> Condition:
    """The parts of it that list dtypes, weight formats and the like."""
    return {name: condition[name] for name in _KINDS if name in condition}


def ways_out_of(condition: Condition, case: Case) -> Iterator[Changes]:
    """Changes that take from `case` one of the features or kinds that the condition asks for."""
    removals = _removals(case)
    yield from (removals[name] for name in condition if name in removals)
    for name, values in kinds_in(condition).items():
        yield from [{name: value} for value in FIELDS[name].choices if value not in values][:1]


def _removals(case: Case) -> dict[str, Changes]:
    split = case.split or Split()
    return {
        **{name: {name: False} for name in FLAGS},
        "slots": with_slots(case, 0) | {"split": case.split and replace(split, sharded_adapters=False)},
        "disabled_slot": {"disabled": ()},
        "shared_intermediate": {"shared_intermediate": 0},
        "further_calls": {"relations": False, "calls": ()},
        "shifted_logits": {"logit_shift": 0},
        "other_parameters": {"activation_parameters": ()},
        "expert_map": {"local_experts": None, "split": case.split and replace(split, ep=1, owners=())},
        "sharded_adapters": {"split": replace(split, sharded_adapters=False)},
        "processes": {"split": replace(split, transport="in-turn")},
    }


def _features(case: Case, neighbours: Neighbours) -> Iterator[tuple[str, Any]]:
    split = case.split or Split()
    one_rank = {"split": case.split and replace(split, tp=1, sharded_adapters=False), "tp_size": 1, "tp_rank": 0}
    for name, changes in _removals(case).items():
        if (has := fact(case, name)) and neighbours.passes(case, changes):
            yield name, True if has is True else {"min": 1}
    if case.tp > 1 and neighbours.passes(case, one_rank):
        yield "tp", {"min": 2}
    if case.local_experts == () and neighbours.passes(case, {"local_experts": (0,)}):
        yield "empty_rank", True


def _sizes(case: Case, roomy: Case, neighbours: Neighbours) -> Iterator[tuple[str, Any]]:
    """A least size is tried on the roomy case: with two tokens, whether they meet a bug is also luck."""
    for name, ample in _AMPLE.items():
        size, bounds = getattr(case, name), {}
        for smaller in (size - 1, size // 2, 1):  # the others, where shrinking did not reach a threshold
            if 0 < smaller < size and all(neighbours.passes(roomy, each) for each in _tries(roomy, name, smaller)):
                bounds["min"] = smaller + 1
                break
        if getattr(roomy, name) < ample and neighbours.passes(case, _resized(case, name, ample)):
            larger = [_resized(case, name, each) for each in range(size + 1, ample)]
            bounds["max"] = size + bisect.bisect_left(larger, True, key=lambda each: not neighbours.fails(case, each))
        if bounds:
            yield name, bounds
    for name in ("block_size", "group_size"):
        size, usual = getattr(case, name), getattr(_PLAIN, name)
        if size != usual and neighbours.passes(case, {name: usual}):
            yield name, {"min" if size > usual else "max": size}


def _tries(roomy: Case, name: str, size: int) -> list[Changes]:
    """A few tokens are tried with several seeds, until about as many values were seen as the roomy case has."""
    draws = min(_MOST_DRAWS, -(-ROOMY_TOKENS // size)) if name == "tokens" else 1
    return [_resized(roomy, name, size) | {"seed": roomy.seed ^ draw} for draw in range(draws)]


def _resized(case: Case, name: str, size: int) -> Changes:
    if name == "experts":
        return with_experts(case, size)
    if name == "slots":
        return with_slots(case, size)
    if name == "rank":
        return {"ranks": tuple(size if rank == case.rank else min(rank, size) for rank in case.ranks)}
    if name == "top_k" and size > case.experts:
        return with_experts(case, size) | {name: size}
    return {name: size}


def _tails(case: Case, neighbours: Neighbours) -> Iterator[tuple[str, Any]]:
    """A width may have to leave a tail in some tile, or to be past one."""

    def whole(names: tuple[str, ...], tile: int) -> Changes:
        return {name: getattr(case, name) + -getattr(case, name) % tile for name in names}

    both = ("hidden", "intermediate")
    if neighbours.passes(case, whole(both, _TILES[-1])):
        tile = next((tile for tile in _TILES if neighbours.passes(case, whole(both, tile))), _TILES[-1])
        tails = [name for name in both if neighbours.passes(case, whole((name,), tile))]
        # A tail of one element also goes away in a tile of two. That of the largest tile is the one that counts.
        while tails and tile < _TILES[-1] and neighbours.fails(case, {tails[0]: 3 * tile}):
            tile *= 2
        yield from ((name, {"not_multiple_of": tile}) for name in tails)
        if not tails:
            yield "either_width", {"not_multiple_of": tile}
        return
    for name in both:
        below = (getattr(case, name) - 1) // _PLAIN.hidden * _PLAIN.hidden
        if below and neighbours.passes(case, {name: below}):
            yield name, {"min": below + 1}
        elif getattr(case, name) > _PLAIN.hidden and neighbours.passes(case, {name: _PLAIN.hidden}):
            yield name, {"min": _PLAIN.hidden + 1}


def _kind(name: str, case: Case, neighbours: Neighbours) -> Condition:
    """The values of that field with which the case does not pass, if it passes with any."""
    own = getattr(case, name)
    tried = {value: neighbours.changed(case, {name: value}) for value in dict.fromkeys((*FIELDS[name].choices, own))}
    # A value that needs other sizes too says nothing by itself.
    others = [value for value, other in tried.items() if other and vars(other) == vars(case) | {name: value}]
    # Most failures have nothing to do with most fields. For a plain value, one other that fails shows that.
    if own == getattr(_PLAIN, name) and name != "dtype":
        if name in _OF_THE_INPUTS or not others or not neighbours.passes(case, {name: others[0]}):
            return {}
    passing = [value for value in others if neighbours.passes(case, {name: value})]
    for value, other in tried.items() if passing else ():
        if other and value not in others:  # it counts if the case still fails at the sizes that it needs
            sizes = {size: getattr(other, size) for size in ("hidden", "intermediate", "shared_intermediate")}
            is_comparable = not neighbours.changed(case, sizes) or neighbours.fails(case, sizes)
            passing += [value] * (is_comparable and neighbours.passes(case, {name: value}))
    if neighbours.is_out_of_time:  # the rest were not all tried
        return {}
    failing = [value for value, other in tried.items() if (other or value == own) and value not in passing]
    return {name: failing} if passing else {}
