"""Other blocks that an output might have come from: the same experts behind a misread router or gate."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from moecheck.core.block import BlockProblem
from moecheck.core.router import SCORES


class Misreading(NamedTuple):
    cause: str
    sentence: str
    problem: BlockProblem
    shared_scale: float = 1  # multiplies the shared expert's output


def misreadings(p: BlockProblem) -> Iterator[Misreading]:
    """The plainest first."""
    routing, router = p.routing, p.routing.router

    def routed_by(tensors: dict[str, Any] | None = None, **settings: Any) -> BlockProblem:
        return replace(p, routing=replace(routing, router=replace(router, **settings), **tensors or {}))

    if router.scale != 1:
        factor, unscaled = f"The routed scaling factor of {router.scale:g}", routed_by(scale=1.0)
        yield Misreading("routed scale", f"{factor} is missing.", unscaled)
        yield Misreading("routed scale", f"{factor} is applied twice.", routed_by(scale=router.scale**2))
        if p.shared is not None:
            yield Misreading("routed scale", f"{factor} multiplies the shared expert too.", p, router.scale)
    if p.shared_gate is not None:
        yield Misreading("shared gate", "The shared expert is not gated.", replace(p, shared_gate=None))
    if routing.expert_scales is not None:
        yield Misreading("router", "The experts' own scales are missing.", routed_by({"expert_scales": None}))
    sentence = f"The routing weights are {'not ' * router.renormalize}renormalised."
    yield Misreading("router", sentence, routed_by(renormalize=not router.renormalize, eps=0.0))
    if routing.bias is not None:
        yield Misreading("router", "Experts are chosen without the selection bias.", routed_by({"bias": None}))
    if router.groups > 1:
        yield Misreading("router", "Experts are chosen without regard to groups.", routed_by(groups=1, top_groups=1))
    by_score = {"expert_table": None, "token_ids": None}
    if routing.expert_table is not None:
        yield Misreading("router", "Experts are chosen by their scores, and not by the table.", routed_by(by_score))

    chooses_otherwise = routing.bias is not None or routing.expert_table is not None or router.groups > 1
    for score, is_plain_top_k, renormalize, scale in itertools.product(
        (each for each in SCORES if each != router.score),
        (False, True) if chooses_otherwise else (False,),
        (router.renormalize, not router.renormalize),
        dict.fromkeys((router.scale, 1.0)),
    ):
        settings: dict[str, Any] = {"score": score, "renormalize": renormalize, "scale": scale, "eps": 0.0}
        words = [f"The router scores by {score}, and not by {router.score}"]
        words += ["it takes the plain top-k"] * is_plain_top_k
        words += ["it renormalises" if renormalize else "it does not renormalise"] * (renormalize != router.renormalize)
        words += ["it has no routed scaling factor"] * (scale != router.scale)
        if is_plain_top_k:
            other = routed_by(by_score | {"bias": None}, **settings, groups=1, top_groups=1)
        elif score != "softmax" or (routing.bias is None and router.groups == 1):
            other = routed_by(**settings)
        else:  # no router has these with a softmax
            continue
        yield Misreading("router", "; ".join(words) + ".", other)
