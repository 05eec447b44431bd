"""The cases of `moecheck check` that follow from what a target declares.

Each declared feature gets a case alone. It must also meet each companion: every activation, weight format and dtype,
adapters, one token, more tokens than a tile holds, padding, further calls and the hostile values. Those pairs are
packed into few cases. An input rule meets only some members of another list, if both lists are long.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from moecheck.core.case import FLAGS, LOGIT_SHIFTS, PROJECTIONS, VALUES, Case, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.chunks import CHUNK_TOKENS
from moecheck.core.conditions import holds
from moecheck.core.errors import InputError
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formats.base import USUAL_GROUP
from moecheck.core.formats.fp8 import FP8_FORMATS
from moecheck.core.formulas import FORMULAS
from moecheck.core.input_quantization import RULES
from moecheck.core.pins import Pins
from moecheck.core.router import DEFAULT_ROUTERS
from moecheck.core.supports import Supports
from moecheck.fuzz.search.space import Space
from moecheck.records.result import Result
from moecheck.runs.standard import at_stage, standard_cases

Changes = dict[str, Any]

_ANY_MEMORY = 2**62  # a case past the memory budget is skipped when it runs, with the bytes that it needs
_SIZES: tuple[Changes, ...] = ({"tokens": 7}, {"hidden": 64}, {"intermediate": 32}, {"experts": 4}, {"top_k": 2})
_MOST_THIN_PRODUCTS = 2**33
_MOST_PAIRS = 48  # between the input rules and another list
_PAST_A_TILE = 17  # tokens
# Several blocks of scales along both axes of every matrix, and more than one tile of 256 inputs.
_SEVERAL_BLOCKS: tuple[Changes, ...] = ({"hidden": 384}, {"intermediate": 256})
_LARGER_BATCHES = (601, 1201, 2401)  # engines choose their tiles by the batch's power of two


@dataclass(frozen=True)
class Trait:
    """Something that a case can have."""

    name: str
    condition: dict[str, Any] = field(compare=False)  # on the cases that have it
    changes: Changes = field(compare=False)  # that give it to a case
    # It hides small errors, or leaves little to compute. So a case with it stands only for its own pairs.
    is_blunt: bool = False
    among: str = ""  # the field of which it is one value, if a case can have only one of those


def declared_features(supports: Supports) -> list[Trait]:
    """What the target says that it takes, as far as its stage has it."""
    ranks = tuple(min(rank, supports.max_rank or rank) for rank in (4, 8)[: supports.max_slots])
    experts = min(4, supports.max_experts or 4)
    local = tuple(dict.fromkeys((experts - 1, *range(experts // 2))))  # only expert 0's rank has a shared expert
    fp8 = next((name for name in reversed(FP8_FORMATS) if name in supports.weight_formats), "")
    sharded = {"split": Split(tp=2, sharded_adapters=True), "ranks": ranks}
    options: dict[str, tuple[dict[str, Any], Changes]] = {
        "adapters": ({"slots": {"min": 1}}, {"ranks": ranks}),
        "expert_map": ({"expert_map": True}, {"local_experts": local}),
        "shared_expert": ({"shared_intermediate": {"min": 1}}, {"shared_intermediate": 48}),
        "sharded_adapters": ({"sharded_adapters": True}, sharded),
        "cuda_graphs": ({"relations": True}, {"relations": True}),
    }
    if grouped := next((name for name in supports.weight_formats if WEIGHT_FORMATS[name].has_groups), ""):
        options["zero_points"] = {"zero_points": True}, {"zero_points": True, "weight_format": grouped}
    for name in FLAGS:
        if name in ("shared_a", "shared_factors"):
            options[name] = {name: True, "slots": {"min": 1}}, {name: True, "ranks": ranks}
        elif name == "shared_gate":
            options[name] = {name: True, "shared_intermediate": {"min": 1}}, {name: True, "shared_intermediate": 48}
        elif name not in ("fp8_activations", "zero_points"):
            options[name] = {name: True}, {name: True}
    found = [
        Trait(name, *option)
        for name, option in options.items()
        if getattr(supports, name, True) and option[1].get("ranks") != ()
    ]
    if supports.fp8_activations and fp8:
        changes = {"fp8_activations": True, "weight_format": fp8}
        found.append(Trait("fp8_activations", {"fp8_activations": True}, changes, is_blunt=True))
    found += [Trait(f"{name} indices", {"indices": name}, {"indices": name}) for name in supports.indices]
    for kind in ("dtype", "weight_format", "activation", "router"):
        found += _kinds(kind, getattr(supports, f"{kind}s"))
    found += _grouped(supports, grouped) + _with_parameters(supports)
    for name in (name for name in supports.input_quantizations if name in RULES):
        has = {"input_quantization": name}
        # A target that takes no other inputs has no sharper cases.
        is_blunt = len(supports.input_quantizations) > 1 and "none" in supports.input_quantizations
        found.append(Trait(f"{name} inputs", has, has, is_blunt, "input_quantization"))
    return _of_stage(found, supports.stage)


def declared_cases(supports: Supports, pins: Pins) -> tuple[Case, ...]:
    supports = supports.in_backward() if pins.backward else supports
    space = Space(supports, pins, _ANY_MEMORY)
    try:
        plain = _with_each(space, space.smallest, [{"tokens": _tokens(pins)}, *_SIZES])
    except InputError:  # the pins and the target's limits leave no case
        return ()
    features, companions = declared_features(supports), _companions(supports, pins.backward)
    cases = [plain, *filter(None, (_alone(space, plain, each) for each in features))]
    cases += _covering(space, plain, features, companions, cases)
    cases += _standard_for_routers(space, plain)
    cases += _served(space, plain)
    return tuple(dict.fromkeys((*cases, *_thin(space, plain, features))))


def unjudged(features: Iterable[Trait], results: Iterable[Result], device_type: str) -> list[str]:
    """A note that names those of the features that no judged case had."""
    judged = [each.case for each in results if each.is_judged and each.has_work]
    missed = [
        each.name
        for each in features
        if not any(holds(each.condition, case) for case in judged) or (each.name, device_type) == ("cuda_graphs", "cpu")
    ]
    return [f"Declared, but never judged: {', '.join(missed)}."] if missed and judged else []


def _kinds(name: str, values: Iterable[str], is_blunt: bool = False) -> list[Trait]:
    return [Trait(value, {name: value}, {name: value}, is_blunt, name) for value in values]


def _grouped(supports: Supports, weight_format: str) -> list[Trait]:
    """Rows of two groups or more."""
    traits = []
    for size in (size for size in supports.group_sizes if weight_format and size != USUAL_GROUP):
        changes = {"group_size": size, "weight_format": weight_format}
        changes |= {"hidden": 2 * size, "intermediate": 2 * size} if size > 0 else {}
        traits.append(Trait(f"groups of {size}", {"group_size": size}, changes, among="weight_format"))
    return traits


def _with_parameters(supports: Supports) -> list[Trait]:
    traits = []
    for name in supports.activations if supports.activation_parameters else ():
        if name in FORMULAS and FORMULAS[name].settings:
            changes = {"activation": name, "activation_parameters": FORMULAS[name].settings[0]}
            condition = {"activation": name, "other_parameters": True}
            traits.append(Trait(f"{name} with other parameters", condition, changes, among="activation"))
    return traits


def _of_stage(traits: list[Trait], stage: str) -> list[Trait]:
    return [each for each in traits if not each.changes.keys() & unused_fields(stage).keys()]


def _companions(supports: Supports, backward: bool) -> list[Trait]:
    kinds = ("dtype", "weight_format", "activation", "router", "ranks", "padded_tokens")
    found = [each for each in declared_features(supports) if len(each.changes) == 1 and each.changes.keys() & kinds]
    # Three experts, since a lone token's first may be missing and its second remote.
    found.append(Trait("one token", {"tokens": 1}, {"tokens": 1, "top_k": min(3, supports.max_experts or 3)}, True))
    found.append(Trait("a second tile", {"tokens": {"min": _PAST_A_TILE}}, {"tokens": _PAST_A_TILE}))
    if supports.stage == "layer" and not backward:
        found.append(Trait("further calls", {"further_calls": True}, {"relations": True, "calls": (1, 11)}))
    else:
        found.append(Trait("further calls", {"further_calls": True}, {"calls": (1, 11)}))
    found += _kinds("values", [name for name in VALUES if name not in ("unit", "exact", "zeros")], is_blunt=True)
    found.append(Trait("zeros", {"values": "zeros"}, {"values": "zeros"}))
    found += _kinds("projection", PROJECTIONS)
    found += [Trait(f"logits {n:+}", {"logit_shift": n}, {"logit_shift": n}) for n in LOGIT_SHIFTS]
    return _of_stage(found, supports.stage)


def _alone(space: Space, plain: Case, feature: Trait) -> Case | None:
    """With one block of scales, or one group of inputs, any rule for finding the right one would do."""
    case = _changed(space, plain, feature.changes)
    is_scaled = case and (case.storage.is_quantized or case.input_quantization in RULES)
    if case and is_scaled and feature.among in ("weight_format", "input_quantization"):
        return _with_each(space, case, _SEVERAL_BLOCKS)
    return case


def _wanted_pairs(features: list[Trait], companions: list[Trait]) -> Iterator[tuple[Trait, Trait]]:
    traits = list(dict.fromkeys((*companions, *features)))
    sizes = Counter(each.among for each in traits)
    for feature, companion in itertools.product(features, companions):
        if feature.name == "cuda_graphs" and companion.among == "values":  # a replay does not look at values
            continue
        lengths = [sizes[each.among] if each.among else 1 for each in (feature, companion)]
        stride = min(-(-math.prod(lengths) // _MOST_PAIRS), *lengths) if feature.among == "input_quantization" else 1
        if (traits.index(feature) + traits.index(companion)) % stride == 0:
            yield feature, companion


def _covering(
    space: Space, plain: Case, features: list[Trait], companions: list[Trait], cases: list[Case]
) -> Iterator[Case]:
    """Each case starts from a pair that is still wanted, and takes on whatever else adds most."""
    traits = list(dict.fromkeys((*companions, *features)))

    def pairs_in(case: Case) -> set[frozenset[Trait]]:
        has = [each for each in traits if holds(each.condition, case)]
        blunt = {each for each in has if each.is_blunt}
        return {pair for pair in map(frozenset, itertools.combinations(has, 2)) if blunt <= pair}

    starts: dict[frozenset[Trait], Case] = {}
    for feature, companion in _wanted_pairs(features, companions):
        pair, case = frozenset((feature, companion)), _changed(space, plain, feature.changes | companion.changes)
        if case and pair in pairs_in(case):
            starts.setdefault(pair, case)
    wanted = starts.keys() - set().union(*map(pairs_in, cases))
    for pair, case in starts.items():
        if pair not in wanted:
            continue
        covered = pairs_in(case) & wanted
        for trait in (each for each in traits if not each.is_blunt):
            if (other := _changed(space, case, trait.changes)) and pair in (more := pairs_in(other) & wanted):
                if len(more) > len(covered):
                    case, covered = other, more
        wanted -= covered
        yield case


def _standard_for_routers(space: Space, plain: Case) -> Iterator[Case]:
    """The standard cases go round the default routers. Those that a target leaves out, its own take over.

    Each further router also gets the last standard case of over 64 experts, since tiles of experts change there.
    """
    stage, routers = plain.stage, space.supports.routers
    if "router" in unused_fields(stage):
        return
    standard = [each for case in standard_cases(stage) for each in at_stage(case, stage)]
    wanted = [(case, routers[n % len(routers)]) for n, case in enumerate(standard) if case.router not in routers]
    wide = [case for case in standard if case.experts > 64][-1]
    wanted += [(wide, router) for router in routers if router not in DEFAULT_ROUTERS]
    for case, router in wanted:
        chosen = vars(case) | {"router": router}
        yield _with_each(space, plain, [{name: value} for name, value in chosen.items()])


def _served(space: Space, plain: Case) -> Iterator[Case]:
    """Sizes of served models that no standard case has, as far as the target takes them."""
    limits = space.supports
    experts, rank = min(512, limits.max_experts or 512), min(128, limits.max_rank or 128)
    eight_slots = ((min(4, rank),) * 8)[: limits.max_slots]
    one_slot = eight_slots[:1]
    full_tiles: Changes = {"tokens": 128, "top_k": 1, "routing": "hot", "ranks": (rank,), "assignment": "single"}
    wide: Changes = {"top_k": 1, "experts": 2, "intermediate": 2304, "ranks": one_slot}
    many_experts: Changes = {"hidden": 16, "intermediate": 16, "experts": experts, "top_k": min(10, experts)}
    many_experts |= {"tokens": 9, "ranks": eight_slots, "local_experts": tuple(range(experts // 2, experts))}
    batches = ({"hidden": 16, "intermediate": 16, "ranks": one_slot, "tokens": T} for T in _LARGER_BATCHES)
    for sizes in (full_tiles, wide, many_experts, *batches):
        yield _with_each(space, plain, [{name: value} for name, value in sizes.items()])


def _thin(space: Space, plain: Case, features: list[Trait]) -> Iterator[Case]:
    """A few tokens past the two largest chunks: one case with adapters and a top-k, and one without."""
    narrow = _with_each(space, plain, [{"hidden": 16}, {"intermediate": 16}])
    adapted = _with_each(space, narrow, [each.changes for each in features if each.name == "adapters"])
    for case, chunk in ((adapted, CHUNK_TOKENS[-2]), (_with_each(space, narrow, [{"top_k": 1}]), CHUNK_TOKENS[-1])):
        if chunk * case.top_k * case.hidden * case.intermediate <= _MOST_THIN_PRODUCTS:
            yield from filter(None, [_changed(space, case, {"tokens": chunk + 5})])


def _tokens(pins: Pins) -> int:
    """Of several that are pinned, the fewest that are still a batch."""
    return min((tokens for tokens in pins.tokens if tokens > 1), default=max(pins.tokens, default=1))


def _with_each(space: Space, case: Case, steps: Iterable[Changes]) -> Case:
    """With those of the changes that the pins, the stage and the target allow."""
    for changes in steps:
        case = _changed(space, case, changes) or case
    return case


def _changed(space: Space, case: Case, changes: Changes) -> Case | None:
    with contextlib.suppress(InputError):
        other = space.suited(case, changes)
        # There a correct kernel overflows too.
        overflows = other.values == "loud_token" and other.dtype == "float16"
        if space.pins.hold_for(other) and not space.supports.refusal(other) and not overflows:
            return other
    return None
