"""The verdict on one call of an engine: whether it is right, which side is at fault, and a small file that shows it."""

import itertools
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.parallel import expert_map, expert_shard
from moecheck.core.problem import Problem
from moecheck.core.saved_call import SavedCall
from moecheck.engines.calls import CallResult, EngineCall
from moecheck.engines.files import ModelFiles, with_inputs
from moecheck.engines.held_weights import how_they_differ, with_held_weights
from moecheck.oracle import Verdict, expect


def audit_call(call: EngineCall, files: ModelFiles, most_tokens: int, out: Path | None) -> CallResult:
    """The first failure among its samples; else the first that is inconclusive; else the pass nearest its limit."""
    results = []
    for tokens in files.samples(call, most_tokens):
        results.append(_audit_tokens(call, files, tokens, out))
        if results[-1].status == "fail":
            break
    worst = max(results, key=lambda each: (each.status == "fail", not each, each.budget_used or 0))
    return replace(worst, judged_tokens=sum(each.judged_tokens for each in results))


def _audit_tokens(call: EngineCall, files: ModelFiles, tokens: Tensor, out: Path | None) -> CallResult:
    p, output = files.problem(call, tokens), call.output[tokens]
    verdict = replace(expect(p, call.precision), numbers=tokens.tolist()).judge(output, measure=False)
    used = [files.adapters[number].path for number in call.adapters[tokens].unique().tolist() if number >= 0]
    result = CallResult(
        layer=call.layer,
        status=verdict.status,
        reason=verdict.reason,
        back_end=call.back_end,
        adapters=tuple(used),
        tokens=len(call.x),
        judged_tokens=len(tokens),
        budget_used=verdict.budget_used,
    )
    if verdict.status != "fail" or not verdict.tokens:
        return result
    result = _with_side(result, call, files, p, tokens, verdict)
    if out is None:
        return result
    names = (f"layer-{call.layer}" + f"-{n}" * (n > 1) + ".safetensors" for n in itertools.count(1))
    path = next(out / name for name in names if not (out / name).exists())
    _cut_down(SavedCall(p, output, call.precision, f"layer {call.layer} in {call.back_end}"), verdict).save(path)
    return replace(result, file=path)


def _with_side(
    result: CallResult, call: EngineCall, files: ModelFiles, p: Problem, tokens: Tensor, verdict: Verdict
) -> CallResult:
    """It goes by the adapter of the first wrong token."""
    if call.held is None or p.expert_map is None:
        return replace(result, reason=f"{result.reason} The engine's weights could not be read, to tell why.")
    token, slot = int(tokens[verdict.tokens[0]]), int(p.token_slot[verdict.tokens[0]])
    same = call.adapters[tokens] == call.adapters[token]
    held = call.held((p.expert_map >= 0).nonzero()[:, 0].tolist(), token)
    names = [files.adapters[number].path for number in files.adapters_in(call.layer)]
    try:
        theirs = with_inputs(with_held_weights(p.select(same), held), call.input_rules)
    except InputError as error:
        return replace(result, reason=f"{error} {result.reason}")
    difference = how_they_differ(theirs, p, slot, names)
    if not difference and held.base is None:
        sentence = "The engine holds the right adapter. Its base weights are repacked, and could not be compared."
        return replace(result, reason=f"{sentence} {result.reason}")
    if not difference:
        sentence = "The engine holds the right weights, so the kernel computes wrongly."
        return replace(result, side="kernel", reason=f"{sentence} {result.reason}")
    with_theirs = expect(theirs, call.precision)
    if with_theirs.judge(call.output[tokens][same], diagnose=False).status == "fail":
        sentence = "The kernel is wrong even for those."
        return replace(result, side="both", reason=f"{difference} {sentence} {result.reason}")
    sentence = "So the weights were loaded wrongly, and the kernel is right for them."
    return replace(result, side="loader", reason=f"{difference} {sentence} {result.reason}")


def _cut_down(saved: SavedCall, verdict: Verdict) -> SavedCall:
    """To the fewest of the wrong tokens that still fail for the same cause, and to their experts."""
    p, output = saved.problem, saved.output
    assert output is not None
    assert p.expert_map is not None
    for count in (count for count in (1, 4) if count < p.tokens):
        chosen = p.topk_ids.new_tensor(verdict.tokens[:count]).long()
        experts = [e for e in p.topk_ids[chosen].unique().tolist() if e >= 0]
        part = expert_shard(p.select(chosen), p.expert_map[experts].tolist())
        part = replace(part, expert_map=expert_map(p.experts, experts, p.x.device))
        again = expect(part, saved.precision).judge(output[chosen])
        if (again.status, again.cause) == ("fail", verdict.cause):
            return replace(saved, problem=part, output=output[chosen])
    return saved
