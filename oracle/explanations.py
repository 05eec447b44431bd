"""Other formulas that an output might have come from. Each is a small, plausible misreading of the right one."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.case import ACTIVATIONS, UNGATED_ACTIVATIONS
from moecheck.core.problem import Problem, Projection
from moecheck.oracle.copies import Arithmetic, expert_terms
from moecheck.oracle.pairs import Pairs
from moecheck.oracle.panel import Panel
from moecheck.oracle.pieces import Piece, Subject
from moecheck.oracle.verdict import name_indices

_TILES = (16, 32, 64, 128, 256)
_COLUMNS_PER_UNKNOWN = 8  # with fewer, a fit by token would fit anything


@dataclass(frozen=True)
class Explanation:
    cause: str
    sentence: str
    output: Tensor  # [T, H]: what that formula gives
    fitted: bool = False  # whether a number in it was chosen to suit the output


@dataclass(frozen=True)
class Evidence:
    """Some tokens of a failed output."""

    problem: Subject
    panel: Panel
    output: Tensor  # float64
    wrong: Tensor  # [T] bool
    all_truth: Tensor  # of every token, not only these

    def run(self, how: Arithmetic) -> Tensor:
        """[copies, T, H]"""
        return expert_terms(self.problem, Pairs.of(self.problem), how).sum(1).transpose(0, 1)

    def misfit(self, predicted: Tensor) -> Tensor:
        """Σz² of each token against outputs [..., T, H]."""
        return ((self.output - predicted) / self.panel.sigma).square().sum(-1).nan_to_num(math.inf)


def _exact(p: Subject) -> Tensor:
    if isinstance(p, Problem):
        return reference.layer(p)
    return expert_terms(p, Pairs.of(p), Arithmetic(1, torch.float64)).sum(1)[:, 0]


def fixed_formulas(e: Evidence) -> Iterator[Explanation]:
    """Explanations with at most one unknown, the plainest first."""
    if not e.output[e.wrong].any():
        yield Explanation("expert missing", "The output there is zero.", torch.zeros_like(e.output))
    for family in (
        _scaled_terms,
        _weight_on_other_side,
        _other_weights,
        _misweighted_terms,
        _activations,
        _weight_decodings,
        _short_sums,
    ):
        yield from family(e)


def by_token(e: Evidence) -> Iterator[Explanation]:
    """Explanations with unknowns for each token, the plainest first. Each can imitate some before it."""
    p, truth = e.problem, e.panel.truth
    if p.hidden < _COLUMNS_PER_UNKNOWN:
        return
    if p.slots and p.rank:
        enabled = replace(p, slot_enabled=torch.ones_like(p.slot_enabled))
        each = [replace(enabled, token_slot=torch.full_like(p.token_slot, s)) for s in range(-1, p.slots)]
        outputs = torch.stack([_exact(q) for q in each])
        best = e.misfit(outputs).argmin(0)
        used = (best[e.wrong] - 1).unique().tolist()
        slots = name_indices([s for s in used if s >= 0])
        sentence = f"They got the adapter of another slot ({slots}{', or none' * (-1 in used)})."
        if torch.equal(best[e.wrong] - 1, p.token_slot[e.wrong].long()):
            sentence = f"They got the adapter of their slot ({slots}), although it is disabled."
        yield Explanation("wrong adapter", sentence, outputs[best, torch.arange(p.tokens)])

    nearest = torch.cdist(e.output, e.all_truth.nan_to_num()).argmin(1)
    yield Explanation("rows permuted", "Their rows hold the right answers of other tokens.", e.all_truth[nearest])

    if p.hidden >= _COLUMNS_PER_UNKNOWN * p.top_k:
        shares = e.panel.directions.vectors[:, -p.top_k :]
        gains = _least_squares(shares, replace(e, output=e.output - (truth - shares.sum(1))))
        lost = (gains < 0.5) & (shares != 0).any(2)
        experts = name_indices(p.topk_ids[lost & e.wrong[:, None]].unique().tolist())
        yield Explanation(
            "expert missing", f"They lack the share of experts {experts}.", truth - _mix(lost.double(), shares)
        )
        if _vary_within_experts(gains, shares, e):
            cause, sentence = "routing weight", "The experts are right, but their routing weights are not."
        else:  # a wrong scale of an expert's weights would look the same
            cause, sentence = "", "Each expert's share points the right way, but has the wrong size."
        yield Explanation(cause, sentence, truth + _mix(gains - 1, shares))
    if not p.weight_on_input and 1 < p.local_experts <= min(64, p.hidden // _COLUMNS_PER_UNKNOWN):
        ids = torch.arange(p.local_experts, device=truth.device).expand(p.tokens, -1)
        x = p.x.repeat(1, p.local_experts) if isinstance(p, Piece) else p.x
        every = replace(p, x=x, topk_ids=ids, topk_weights=torch.ones_like(ids).float(), expert_map=None)
        outputs = expert_terms(every, Pairs.of(every), Arithmetic(1, torch.float64))[:, :, 0]
        shared, outputs = outputs[:, : -p.local_experts].sum(1), outputs[:, -p.local_experts :]
        gains = _least_squares(outputs, replace(e, output=e.output - shared))
        is_routed = (reference.local_ids(p.topk_ids, p.expert_map)[:, :, None] == ids[:, None]).any(1)
        if (gains[~is_routed & e.wrong[:, None]] > p.topk_weights.abs().min() / 2).any():
            sentence = "They hold the output of an expert that they were not routed to."
            yield Explanation("wrong expert", sentence, shared + _mix(gains, outputs))


def _vary_within_experts(gains: Tensor, shares: Tensor, e: Evidence) -> bool:
    """Whether the factors [T, k] on the experts' shares belong to the pairs, and not to the experts or the slots."""
    p = e.problem
    counted = (shares != 0).any(2) & e.wrong[:, None]
    kinds = (p.topk_ids * (p.slots + 1) + p.token_slot[:, None] + 1)[counted]
    _, kind, counts = kinds.unique(return_inverse=True, return_counts=True)
    errors = gains[counted] - 1
    means = errors.new_zeros(len(counts)).index_add_(0, kind, errors) / counts
    spare = len(errors) - len(counts)
    # FP8 inputs are so noisy that these factors can stand in for other errors.
    if spare < 4 or p.fp8_activations:
        return False
    return bool((errors - means[kind]).square().sum() / spare > 0.05 * errors.square().mean())


def _least_squares(vectors: Tensor, e: Evidence) -> Tensor:
    """[T, n]: the mix of each token's `vectors` [T, n, H] that is nearest its output."""
    sigma = e.panel.sigma + 1e-3 * e.panel.sigma.mean()  # a token with no local expert has next to none
    return (torch.linalg.pinv((vectors / sigma[:, None]).mT) @ (e.output / sigma)[:, :, None])[:, :, 0]


def _mix(gains: Tensor, vectors: Tensor) -> Tensor:
    return (gains[:, :, None] * vectors).sum(1)


class _Altered(Arithmetic):
    """One copy, in which `values(name, tensor)` may change any named term or grid, and `operands` a base matmul."""

    def __init__(
        self,
        values: Callable[[str, Tensor], Tensor] = lambda _, value: value,
        operands: Callable[[Tensor], Tensor] = lambda w: w,
    ) -> None:
        super().__init__(1, torch.float64)
        self._values, self._operands = values, operands

    def round(self, place: str, value: Tensor, grid: str) -> Tensor:
        return self._values(grid, value)

    def term(self, name: str, value: Tensor) -> Tensor:
        return self._values(name, value)

    def multiply(self, v: Tensor, w: Tensor, place: str | None) -> Tensor:
        return v @ self._operands(w).T


def _changing(names: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> _Altered:
    return _Altered(values=lambda name, value: change(value) if name in names else value)


def _term_groups(e: Evidence) -> Iterator[tuple[str, tuple[str, ...]]]:
    for kind in ("adapter", "bias"):
        names = tuple(name for name in e.panel.directions.names if name.endswith(kind))
        if len(names) > 1:
            yield kind, names
        if len(names) == 3:
            yield f"gate and up {kind}", names[:2]
        yield from ((name.replace(".", " "), (name,)) for name in names)
    if e.problem.shared:
        yield "shared expert", ("shared",)


def _scaled_terms(e: Evidence) -> Iterator[Explanation]:
    truth = e.panel.truth
    for label, names in _term_groups(e):

        def at(gain: float, names: tuple[str, ...] = names) -> Tensor:
            return e.run(_changing(names, lambda value: value * gain))[0]

        without = at(0)
        yield Explanation(f"{label} missing", f"The error equals the missing {label} term.", without)
        gain, output, slope = 1.0, truth, truth - without
        for _ in range(4):  # the secant method, since a term before the activation does not act linearly
            step = _step(e, output, slope)
            if not 1e-7 < abs(step) < 1e4:
                break
            gain, before, output = gain + step, output, at(gain + step)
            slope = (output - before) / step
        how = "counted twice" if abs(gain - 2) < 0.02 else f"scaled by {gain:.4g}"
        yield Explanation(f"{label} scaled", f"The error equals the {label} term {how}.", output, fitted=True)

    gain = 1 + _step(e, truth, truth)
    sentence = f"The whole output is scaled by {gain:.6g}"
    # Cutting instead of rounding loses 0.72·u of a value on average, and a kernel may do it in up to seven places.
    if 0.3 < (1 - gain) / (torch.finfo(e.problem.x.dtype).eps / 2) < 5:
        yield Explanation("lower precision", f"{sentence}, as by casts that truncate.", gain * truth, fitted=True)
    else:
        yield Explanation("output scaled", f"{sentence}.", gain * truth, fitted=True)


def _step(e: Evidence, output: Tensor, slope: Tensor) -> float:
    """How far along `slope` the evidence lies from `output`. Tokens that are plainly right have no say."""
    rows = e.wrong if e.misfit(e.panel.truth).max() > 100 * e.problem.hidden else slice(None)
    along, error = (slope / e.panel.sigma)[rows], ((e.output - output) / e.panel.sigma)[rows]
    return float(((along * error).sum() / along.square().sum()).nan_to_num(0))


def _weight_on_other_side(e: Evidence) -> Iterator[Explanation]:
    if not isinstance(p := e.problem, Problem):
        return
    sentence = f"The routing weight is applied to the experts' {'output' if p.weight_on_input else 'input'}."
    yield Explanation("routing weight", sentence, reference.layer(replace(p, weight_on_input=not p.weight_on_input)))


def _other_weights(e: Evidence) -> Iterator[Explanation]:
    p = e.problem
    weights, total = p.topk_weights, p.topk_weights.sum(1, keepdim=True)
    for how, used in (("applied twice", weights.square()), ("left out", weights**0), ("normalized", weights / total)):
        yield Explanation("routing weight", f"The routing weights are {how}.", _exact(replace(p, topk_weights=used)))


def _misweighted_terms(e: Evidence) -> Iterator[Explanation]:
    weight = Pairs.of(e.problem).weight[:, None, None]
    factor, how = 1 / weight, "is added after the routing weight, not before"
    if e.problem.weight_on_input:
        factor, how = weight, "is multiplied by the routing weight, which its input already had"
    for name in (name for name in e.panel.directions.names if name.startswith("down.")):
        output = e.run(_changing((name,), lambda value: value * factor))[0]
        yield Explanation("routing weight", f"The {name.replace('.', ' ')} {how}.", output)
    if e.problem.weight_on_input and e.problem.rank:
        early = {"gate.adapter": 1 / weight, "up.adapter": 1 / weight}
        sentence = "The adapters get the input without its routing weight"
        for factors, more in ((early, ""), (early | {"down.adapter": weight}, ", and apply that to down's term")):
            output = e.run(_Altered(lambda name, value, factors=factors: value * factors.get(name, 1)))[0]  # type: ignore[misc]
            yield Explanation("routing weight", f"{sentence}{more}.", output)


def _activations(e: Evidence) -> Iterator[Explanation]:
    p, f = e.problem, e.problem.activation
    if f is None:
        return
    if isinstance(p, Piece) and f.gated:
        yield Explanation(
            "gate and up swapped", "Gate and up are swapped.", _exact(replace(p, x=p.x.roll(p.hidden, 1)))
        )
    if isinstance(p, Problem) and p.gate is not None:
        yield Explanation("gate and up swapped", "Gate and up are swapped.", _exact(replace(p, gate=p.up, up=p.gate)))
    names = ACTIVATIONS if f.gated else UNGATED_ACTIVATIONS
    others = {f"is {name}, not {f.name}": Activation(name) for name in names if name != f.name}
    if f.name == "swiglu_oai":
        others = {"has no clamp": replace(f, limit=math.inf), "has no alpha": replace(f, alpha=1.0)} | others
        output = e.run(_changing(("activation.up",), lambda value: value - 1))[0]
        yield Explanation("activation", "The activation multiplies by up, not by up + 1.", output)
    elif f.curve == "gelu":
        others = {"is GELU's tanh approximation": _TanhGelu(f.name)} | others
    for how, other in others.items():
        yield Explanation("activation", f"The activation {how}.", _exact(replace(p, activation=other)))


class _TanhGelu(Activation):
    def gating(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


def _weight_decodings(e: Evidence) -> Iterator[Explanation]:
    p = e.problem
    if all(q.format == "mxfp4" for q in p.projections.values()):
        output = e.run(_Altered(operands=lambda w: w.unflatten(1, (-1, 2)).flip(2).flatten(1)))[0]
        yield Explanation("weight decoding", "The two nibbles of each MXFP4 byte are swapped.", output)

    def shared_scales(_: str, q: Projection, span: int) -> Projection:
        if q.scales is None:
            return q
        return replace(q, scales=q.scales[:, :, torch.arange(q.scales.shape[2], device=q.scales.device) // span * span])

    if not isinstance(p, Problem) or p.up.scales is None:
        return
    for span in (2, 4, 8):
        output = reference.layer(p.with_projections(functools.partial(shared_scales, span=span)))
        yield Explanation("weight decoding", f"One scale serves {span} blocks along K.", output)

    def first_scales(_: str, q: Projection) -> Projection:
        return q if q.scales is None else replace(q, scales=q.scales[:1].expand_as(q.scales))

    output = reference.layer(p.with_projections(first_scales))
    yield Explanation("weight decoding", "Every expert is given the scales of the first.", output)


def _short_sums(e: Evidence) -> Iterator[Explanation]:
    p = e.problem

    def first(values: Tensor, count: int) -> Tensor:
        return values * (torch.arange(values.shape[-1], device=values.device) < count)

    for tile in _TILES:
        if p.hidden % tile or p.intermediate % tile:
            output = e.run(_Altered(operands=lambda w, tile=tile: first(w, w.shape[1] // tile * tile)))[0]  # type: ignore[misc]
            yield Explanation("inputs missing", f"The matmuls stop at the last whole tile of {tile} inputs.", output)
        if tile < p.rank:
            output = e.run(_changing(("gate.a", "up.a", "down.a"), lambda low, tile=tile: first(low, tile)))[0]  # type: ignore[misc]
            yield Explanation("ranks missing", f"Only the first {tile} ranks of the adapters are used.", output)
