"""What tells cases apart, and which pairs of such features have been judged together."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from moecheck.core.case import FLAGS, LISTED, Case, unused_fields
from moecheck.core.case_parts import Split
from moecheck.core.chunks import CHUNK_TOKENS

Feature = tuple[str, str]
Pair = tuple[Feature, Feature]


def features(case: Case) -> dict[str, str]:
    """One value for each feature that applies to the case."""
    T, H, I, E, k, split = case.tokens, case.hidden, case.intermediate, case.experts, case.top_k, case.split or Split()
    found = {name: getattr(case, name) for name in (*LISTED, "routing", "values")}
    found |= {name: "yes" if getattr(case, name) else "no" for name in FLAGS}
    found = {name: value for name, value in found.items() if name not in unused_fields(case.stage)}
    found |= {
        "tokens": _band(T, 0, 1, 2, 16, 64, 256),
        "hidden": _edge(H),
        "intermediate": _edge(I // case.tp),
        "experts": _band(E, 1, 2, 9, 65, 257),
        "top_k": "1" if k == 1 else "other" if k & (k - 1) else "a power of two",
        "pairs an expert": _band(-(-T * k // E), 0, 2, 17, 145),
        "slots": _band(case.slots, 0, 1, 2, 9),
        "shared_expert": "yes" if case.shared_intermediate else "no",
        "calls": "relations" if case.relations else "a sequence" if case.calls else "one",
        "placement": _placement(case, split),
        "tp": "none" if case.tp == 1 else "sharded adapters" if split.sharded_adapters else "replicated adapters",
    }
    if case.ranks:
        found["rank"] = _band(case.rank, 1, 2, 17, 65, 129)
        found["adapters"] = "one disabled" if case.disabled else "mixed ranks" if len(set(case.ranks)) > 1 else "alike"
        found["assignment"] = (
            "every slot and base" if case.assignment == "mixed" and case.slots < T else case.assignment
        )
        found["load"] = "few pairs a group" if 8 * T * k <= E * case.slots else "many pairs a group"
    if case.backward:
        found["incoming gradient"] = "strided" if case.strided_gradient else "contiguous"
    if case.storage.has_groups:
        found["group_size"] = str(case.group_size)
    if case.activation_parameters:
        found["activation_parameters"] = "others"
    if case.stage != "layer":
        found |= {"block_size": _band(case.block_size, 1, 16, 17, 65), "projection": case.projection}
    if split.transport != "in-turn":
        found["transport"] = split.transport
    elements = {"a weight": E * H * I, "x": T * H, "the pairs' outputs": T * k * H, "the pairs' activations": T * k * I}
    if max(elements.values()) > 2**24:
        found["size"] = next((f"{name} past 2³¹ elements" for name, n in elements.items() if n > 2**31), "large")
    if min(CHUNK_TOKENS) < T:
        found["chunks"] = f"past {max(chunk for chunk in CHUNK_TOKENS if chunk < T):,} tokens"
    if case.stage == "route":
        found["logits"] = "shifted up" if case.logit_shift > 0 else "shifted down" if case.logit_shift else "centred"
    return {"limit": "one past"} if case.past_limit else found


def _band(value: int, *starts: int) -> str:
    at = bisect.bisect_right(starts, value)
    if at == len(starts):
        return f"{starts[-1]} or more"
    return str(value) if starts[at] == starts[at - 1] + 1 else f"{starts[at - 1]} to {starts[at] - 1}"


def _edge(size: int) -> str:
    if size < 15:
        return "under 15"
    if size % 16 == 0:
        return "a multiple of 16" if size % 128 else "a multiple of 128"
    return "beside a multiple of 16" if size % 16 in (1, 15) else "other"


def _placement(case: Case, split: Split) -> str:
    if case.local_experts is not None:
        return "one rank's part"
    if split.ep == 1:
        return "none"
    if len(set(split.owners) or range(case.experts)) < split.ep:
        return "an empty rank"
    if not split.owners:
        return "contiguous"
    if all(owner == e % split.ep for e, owner in enumerate(split.owners)):
        return "round-robin"
    return "uneven" if list(split.owners) == sorted(split.owners) else "arbitrary"


def pairs(case: Case) -> Iterator[Pair]:
    """Each feature is also paired with itself, which stands for it alone."""
    return itertools.combinations_with_replacement(sorted(features(case).items()), 2)


class Coverage:
    """Which pairs were tried and judged, and which pairs are known to be possible because a drawn case had them."""

    def __init__(self) -> None:
        self._tried: Counter[Pair] = Counter()  # judged or not, or what a target declines would stay novel for ever
        self._judged: set[Pair] = set()
        self._possible: set[Pair] = set()

    def add(self, case: Case, judged: bool) -> None:
        """A case without tokens says something of its other features only together with that one."""
        counted = [pair for pair in pairs(case) if case.tokens or ("tokens", "0") in pair]
        self._tried.update(counted)
        self._possible.update(counted)
        self._judged.update(counted * judged)

    def survey(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._possible.update(pairs(case))

    def novelty(self, case: Case) -> float:
        found = list(pairs(case))
        self._possible.update(found)
        return sum((1 + self._tried[pair]) ** -2 for pair in found if case.tokens or ("tokens", "0") in pair) / 300

    def summary(self) -> dict[str, Any]:
        """Pairs are listed as missed only where each of the two was reached by itself."""
        missed = self._possible - self._judged
        alone = {first for first, second in missed if first == second}
        together = [pair for pair in missed if not alone.intersection(pair)]
        return {
            "pairs_judged": len(self._judged),
            "pairs_possible": len(self._possible),
            "never_reached": sorted(": ".join(feature) for feature in alone),
            "never_together": sorted(" with ".join(": ".join(feature) for feature in pair) for pair in together),
        }
