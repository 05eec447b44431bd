"""Naming a finding's cause. On a shrunk case almost any explanation fits, so the case is grown again first."""

from dataclasses import replace

from moecheck.core.case import Case
from moecheck.fuzz.neighbours import Neighbours, Run
from moecheck.fuzz.shrinking import Changes, with_experts
from moecheck.records.finding import SYMPTOMS
from moecheck.records.result import Result

ROOMY_TOKENS, ROOMY_EXPERTS, ROOMY_RANK = 24, 4, 8
_FEWER_TOKENS = 8
_WIDER = 128  # added to a width, which keeps its tail in every tile up to that size
_MANY_TOKENS = 1024  # with more, a wider case is dear and adds little
_SMALL_ERROR = 10  # times the budget; under it, a finer dtype tells explanations apart better


def grown(case: Case, neighbours: Neighbours, tokens: int = ROOMY_TOKENS, wider: int = _WIDER) -> Case:
    """A case with more tokens, experts, columns and ranks that fails too, as far as it can be grown."""
    steps = _growth(case, tokens, wider)
    at_once = {name: value for step in steps for name, value in step.items()}
    for step in [at_once] if neighbours.fails(case, at_once) else steps:
        if neighbours.fails(case, step):
            case = neighbours.changed(case, step) or case
    return case


def diagnosed(shrunk: Result, roomy: Case, neighbours: Neighbours, run: Run) -> Result:
    """`shrunk` with the cause that `roomy` shows, if a fresh case of other values and size shows it too."""
    if shrunk.kind != ("fail", "") or shrunk.signature in SYMPTOMS:
        return shrunk
    cause, explanation = _confirmed(roomy, neighbours, run)
    if not cause and shrunk.signature:  # the roomy case may have reached a second bug, and two have no one cause
        modest = grown(shrunk.case, neighbours, _FEWER_TOKENS, wider=0)
        # On hostile values, such as one very loud token, an error that is anything but small looks like a lost term.
        if modest != roomy and modest.values == roomy.values and (again := _confirmed(modest, neighbours, run))[0]:
            cause, explanation = again
    return shrunk.explained_by(cause, explanation)


def with_that_cause(kinds: dict[str, list[str]], cause: str, roomy: Case, neighbours: Neighbours, run: Run) -> Changes:
    """Those lists without the values with which `roomy` fails plainly but for another cause: that is another bug."""

    def may_have_it(name: str, value: str) -> bool:
        if neighbours.is_out_of_time or not (other := neighbours.changed(roomy, {name: value})):
            return True
        result = run(other, "cause")
        return result.signature == cause or (result.budget_used or 0) < _SMALL_ERROR

    return {name: [value for value in values if may_have_it(name, value)] for name, values in kinds.items()}


def _confirmed(case: Case, neighbours: Neighbours, run: Run) -> tuple[str, str]:
    """A cause, or none, and the explanation."""
    if (neighbours.result(case).budget_used or _SMALL_ERROR) < _SMALL_ERROR and case.dtype == "bfloat16":
        if neighbours.fails(case, {"dtype": "float16"}):
            case = replace(case, dtype="float16")
    first = run(case, "place" if case.tokens <= _MANY_TOKENS else "cause")
    if first.kind != ("fail", "") or not first.signature:
        return "", first.explanation
    fresh = replace(case, seed=(case.seed + 1) % 2**63)
    more_tokens = {"tokens": fresh.tokens + 7}
    if _takes_any_tokens(fresh) and neighbours.fails(fresh, more_tokens):
        fresh = neighbours.changed(fresh, more_tokens) or fresh
    if run(fresh, "cause").signature != first.signature:
        return "", "No explanation held on a fresh case." * bool(first.explanation)
    return first.signature, first.explanation


def without_cause(failure: Result) -> Result:
    """For a failure whose diagnosis was not tried on another case."""
    if not failure.explanation or failure.signature in ("", *SYMPTOMS) or failure.kind != ("fail", ""):
        return failure
    return failure.explained_by("", "")


def _takes_any_tokens(case: Case) -> bool:
    return case.source is None or case.source.prompt is None


def _growth(case: Case, tokens: int, wider: int) -> list[Changes]:
    steps: list[Changes] = []
    if _takes_any_tokens(case):
        steps.append({"tokens": max(case.tokens, tokens)})
    if case.source is None and not case.adapters:
        experts = max(case.experts, ROOMY_EXPERTS)
        steps.append((with_experts(case, experts) if experts > case.experts else {}) | {"top_k": max(case.top_k, 2)})
        for name in ("hidden", "intermediate") if case.tokens <= _MANY_TOKENS else ():
            steps.append({name: getattr(case, name) + wider * (getattr(case, name) < _WIDER)})
    if case.ranks and not case.adapters:
        # Ranks keep their ratios, and one slot gets a neighbour.
        factor = -(-ROOMY_RANK // case.rank)
        steps.append({"ranks": tuple(rank * factor for rank in case.ranks) * (2 if case.slots == 1 else 1)})
    # A shrunk case may need these only to make its one token meet the bug.
    steps += [{"routing": "uniform"}, {"assignment": "mixed"}, {"values": "unit"}]
    return steps
