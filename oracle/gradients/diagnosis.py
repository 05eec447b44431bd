"""Where a gradient is wrong, and which mistake would give just that."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.activation_steps import Step, run_steps
from moecheck.core.backward import OF_TOKENS, BackwardProblem
from moecheck.core.formulas import FORMULAS
from moecheck.core.problem import Problem
from moecheck.oracle.gradients.formula import Exact, PullBack, Selection, differentiated, gradients
from moecheck.oracle.gradients.limits import Limits
from moecheck.oracle.verdict import name_indices

Explanation = tuple[str, str, Tensor]  # a cause, a sentence, and the rows that it predicts
_TILES = (16, 32, 64, 128)
_LEAST_ELEMENTS = 8  # fewer would fit a free factor by chance


def describe_rows(p: Problem, name: str, numbers: Tensor) -> str:
    if name in OF_TOKENS:
        return f"{_listed('token', numbers)} of {p.tokens}"
    owned = torch.arange(p.experts, device=numbers.device)
    if p.expert_map is not None:
        owned = owned[p.expert_map >= 0][p.expert_map[p.expert_map >= 0].argsort()]
    experts = _listed("expert", owned[numbers % p.local_experts])
    return f"{experts} in {_listed('slot', numbers // p.local_experts)}" if "lora" in name else experts


def _listed(word: str, numbers: Tensor) -> str:
    distinct = numbers.unique().tolist()
    return f"{word}{'s' * (len(distinct) > 1)} {name_indices(distinct)}"


@dataclass(frozen=True, eq=False)
class _Mistake(Exact):
    without: tuple[str, ...] = ()  # terms of the formula
    by_pair: Tensor | None = None  # [T, k]: a factor on the gradient that each pair is given
    slopes_of: Callable[[Tensor, Tensor], Tensor] | None = None  # in place of the activation's own

    def term(self, name: str, value: Tensor) -> Tensor:
        return value * (name not in self.without)

    def incoming(self, gradient: Tensor, token: Tensor, choice: Tensor) -> Tensor:
        return gradient if self.by_pair is None else gradient * self.by_pair[token, choice, None]

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> tuple[Tensor, PullBack]:
        return f.gating(gate, up), differentiated(self.slopes_of or f.gating, gate, up)[1]


def explain(
    b: BackwardProblem,
    chosen: Selection,
    name: str,
    limits: Limits,
    is_wrong: Tensor,
    values: Tensor,
    truth: dict[str, Tensor],
) -> tuple[str, str]:
    """A cause and a sentence. One counts if, on the wrong rows, it leaves no more than rounding would."""
    if not values[is_wrong].isfinite().all():
        return "not finite", "It holds NaN or infinity."
    if not values[is_wrong].any():
        return "zero gradient", "It is zero there."

    def left_by(explanation: Explanation) -> float:
        rest = torch.where(is_wrong[:, None], values - explanation[2], 0)
        return limits.used(limits.truth + rest)

    # A mistake of the formula has no free factor, and so comes first.
    of_formula = _of_the_formula(b, chosen, name, limits, int(is_wrong.byte().argmax()), values)
    for explanations in (of_formula, _of_the_rows(limits, is_wrong, values)):
        fitting = [(left, each) for each in explanations if (left := left_by(each)) <= 1]
        if fitting and limits.used(values) > 2 * (best := min(fitting, key=lambda pair: pair[0]))[0]:
            return best[1][:2]
    return _misplaced(b, name, limits, is_wrong, values, truth) or (
        "",
        "None of the explanations tried fits the error.",
    )


def _of_the_formula(
    b: BackwardProblem, chosen: Selection, name: str, limits: Limits, row: int, values: Tensor
) -> Iterator[Explanation]:
    """Each is first tried on that one wrong row, which costs far less and rules out most."""
    number, nothing = limits.numbers[row, None], limits.numbers[:0]
    if name in OF_TOKENS:
        first, needed = Selection(number, nothing), Selection(chosen.tokens, nothing)
    else:
        first, needed = Selection(nothing, number % b.layer.local_experts), Selection(nothing, chosen.experts)
    for cause, sentence, mistake in _mistakes(b.layer):
        found = gradients(b, first, mistake)[name]
        z = (values[row] - found.values[0, found.numbers == number]) / limits.sigma[row]
        if z.square().sum() <= limits.squares[row]:
            yield cause, sentence, gradients(b, needed, mistake)[name].values[0]


def _mistakes(p: Problem) -> Iterator[tuple[str, str, _Mistake]]:
    firsts = [name for name in p.projections if name != "down"]
    for names in dict.fromkeys((*((name,) for name in p.projections), tuple(firsts))):
        for kind in ("adapter", "weight") if p.rank else ("weight",):
            terms = tuple(f"back through {name}'s {kind}" for name in names)
            sentence = f"It lacks the gradient that comes back through the {kind} of {' and '.join(names)}."
            yield f"{kind} path missing", sentence, _Mistake(terms)
        for kind in ("adapter",) * bool(p.rank) + ("bias",) * (p.down.bias is not None):
            sentence = f"It was worked out from {' and '.join(names)} without the {kind}."
            yield f"{kind} missing", sentence, _Mistake(tuple(f"{name}'s {kind}" for name in names))
    for name in firsts if p.gate and p.rank else ():
        terms = tuple(f"back through {name}'s {kind}" for kind in ("adapter", "weight"))
        yield "weight path missing", f"It lacks all that comes back through {name}.", _Mistake(terms)

    weights = p.topk_weights.double()
    yield (
        "routing weight",
        "The routing weight was left out.",
        _Mistake(by_pair=weights.reciprocal().nan_to_num(0, 0, 0)),
    )
    yield "routing weight", "The routing weight was applied once too often.", _Mistake(by_pair=weights)
    for words, is_lost in _lost_pairs(p):
        yield "pairs missing", f"It lacks {words}.", _Mistake(by_pair=(~is_lost).double())

    f = p.activation
    flat = functools.partial(run_steps, f, take=_with_flat_curves)
    yield "slope", "The activation's slope lacks the term from its sigmoid, tanh or erf.", _Mistake(slopes_of=flat)
    for words, function in f.formula.misreadings.items():
        sentence = f"The slope is that of an activation that {words.format(**f.parameters)}."
        yield "slope", sentence, _Mistake(slopes_of=functools.partial(function, **f.parameters))
    for curve in (curve for curve in ("silu", "gelu") if curve != f.curve):
        yield "slope", f"The slope is that of {curve}.", _Mistake(slopes_of=FORMULAS[curve].function)


def _with_flat_curves(step: Step, values: dict[int, Tensor]) -> Tensor:
    return step(values).detach() if step.name in ("sigmoid", "tanh", "erf") else step(values)


def _lost_pairs(p: Problem) -> Iterator[tuple[str, Tensor]]:
    ids = reference.local_ids(p.topk_ids, p.expert_map)
    choices = torch.arange(p.top_k, device=ids.device).expand_as(ids)
    if p.top_k > 1:
        yield "each token's last expert", choices == p.top_k - 1
        yield "all but each token's first expert", choices > 0
        yield "all but the expert with each token's highest number", ids < ids.amax(1, keepdim=True)
    keys, order = (
        (ids * (p.slots + 1) + reference.token_slots(p.token_slot, p.slot_enabled)[:, None]).flatten().sort(stable=True)
    )
    starts, ends = (torch.searchsorted(keys, keys, right=right) for right in (False, True))
    back = order.argsort()
    place, count = (
        each[back].view_as(ids) for each in (torch.arange(len(keys), device=ids.device) - starts, ends - starts)
    )
    yield "the last token of each expert", place == count - 1
    for tile in (tile for tile in _TILES if tile < int(count.max())):
        yield f"each expert's tokens past its last whole tile of {tile}", place >= count - count % tile
        yield f"all but each expert's first {tile} tokens", place >= tile


def _of_the_rows(limits: Limits, is_wrong: Tensor, values: Tensor) -> Iterator[Explanation]:
    yield "zero gradient", "Parts of it are zero, and the rest is right.", limits.truth * (values != 0)
    along, z = (each[is_wrong] / limits.sigma[is_wrong] for each in (limits.truth, values))
    if along.count_nonzero() >= _LEAST_ELEMENTS:
        factor = float((along * z).sum() / along.square().sum())
        yield (
            "scaled gradient",
            f"It is the right one times {factor:.{3 + (abs(factor - 1) < 0.01) * 2}g}.",
            factor * limits.truth,
        )


def _misplaced(
    b: BackwardProblem, name: str, limits: Limits, is_wrong: Tensor, values: Tensor, truth: dict[str, Tensor]
) -> tuple[str, str] | None:
    """Right values in a wrong place bring their own rounding, not that of the place. So only its size is compared."""
    if name in OF_TOKENS or limits.truth[is_wrong].count_nonzero() < _LEAST_ELEMENTS:
        return None
    found, options = values[is_wrong], []
    swapped = name.replace("gate", "up") if name.startswith("gate") else name.replace("up", "gate")
    if swapped != name and swapped in truth:
        options.append(("gate and up swapped", f"It is the gradient of {swapped}.", truth[swapped][limits.numbers]))
    if "bias" not in name:
        shape = b.leaves[name.partition(" ")[0]].shape[-2:]
        options.append(("transposed", "It is transposed.", limits.truth.unflatten(1, shape).mT.flatten(1)))
    nearest = truth[name][torch.cdist(values, truth[name]).argmin(1)]
    options.append(("wrong expert", "It is that of another expert or slot.", nearest))
    noise = limits.sigma[is_wrong].norm() / limits.truth[is_wrong].norm() * found.norm()
    most = min(2 * noise, (found - limits.truth[is_wrong]).norm() / 8)
    return next(((cause, words) for cause, words, rows in options if (found - rows[is_wrong]).norm() <= most), None)
