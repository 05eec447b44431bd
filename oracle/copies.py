"""Many copies of the layer at once, each with its own arithmetic. Tensors here are [pairs, copies, width]."""

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.problem import Projection
from moecheck.oracle.pairs import Pairs, adapter
from moecheck.oracle.pieces import Piece, Subject


class Arithmetic:
    """Exact arithmetic. A subclass departs from it differently in each copy."""

    merges_adapters = False
    shrink_parts = 1

    def __init__(self, copies: int, dtype: torch.dtype) -> None:
        self.copies, self.dtype = copies, dtype

    def round(self, place: str, value: Tensor, grid: str) -> Tensor:
        """Places with the same `grid` name round onto the same values.

        Where one value is rounded again, they must: in a kernel the second rounding is exact, while onto a grid
        that is almost the same it would scale every element alike.
        """
        return value

    def quantized(self, v: Tensor, q: Projection) -> Tensor:
        """`v` as the base matmul of `q` gets it, when activations are FP8."""
        return v

    def multiply(self, v: Tensor, w: Tensor, place: str | None) -> Tensor:
        """`v·wᵀ`, where `w` may be rounded at `place`."""
        return v @ w.T

    def accumulated(self, total: Tensor, squares: Tensor, terms: int, name: str) -> Tensor:
        """A sum of `terms` products, whose squares add up to `squares`."""
        return total

    def carried(self, start: Tensor, terms: int, name: str) -> Tensor:
        """`start` after an accumulator has held it while that many products were added."""
        return start

    def repeated(self, total: Tensor, squares: Tensor, terms: Tensor | int, start: Tensor | None, name: str) -> Tensor:
        """`total` where its `terms` products are all equal, and were added one by one onto `start`."""
        return total

    def approximate(self, value: Tensor) -> Tensor:
        """The result of a transcendental function."""
        return value

    def sigmoid(self, argument: Tensor) -> Tensor:
        return torch.sigmoid(argument)

    def activated(self, f: Activation, gate: Tensor, up: Tensor, hidden: Tensor) -> Tensor:
        """The activation's result, given with its inputs."""
        return hidden

    def term(self, name: str, value: Tensor) -> Tensor:
        """A named part of the formula: `gate.bias`, `down.adapter` and so on."""
        return value

    def split_weight(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The routing weight as two factors, applied before and after the down projection."""
        return torch.ones_like(weight), weight


def expert_terms(p: Subject, pairs: Pairs, how: Arithmetic) -> Tensor:
    """[T, k, copies, H]: each expert's weighted output. A shared expert comes first, as one more."""
    if isinstance(p, Piece):
        return _piece_terms(p, pairs, how)
    x = p.x[pairs.token, None].to(how.dtype)
    weight = how.round("routing_weight", pairs.weight.to(how.dtype)[:, None, None], "weight")
    if p.weight_on_input:
        x, weight = how.round("weighted", x * weight, "input"), torch.ones_like(weight)
    up = _project(p, "up", pairs, x, None, how)
    gate, up = (_project(p, "gate", pairs, x, None, how), up) if p.gate else (up, up.new_ones(1, 1, 1))
    early, late = how.split_weight(weight)
    hidden = how.activated(p.activation, gate, up, _activate(p.activation, gate, up, how))
    hidden = how.round("hidden", hidden * early, "hidden")
    out = _project(p, "down", pairs, hidden, early, how)
    terms = pairs.by_token(how.round("weighted", out * late, "down").expand(-1, how.copies, -1))
    if shared := p.shared_layer():
        return torch.cat([how.term("shared", expert_terms(shared, Pairs.of(shared), how)), terms], 1)
    return terms


def _piece_terms(p: Piece, pairs: Pairs, how: Arithmetic) -> Tensor:
    out = p.inputs(pairs.token, pairs.choice)[:, None].to(how.dtype)
    if p.activation:
        gate, up = p.halves(out)
        hidden = _activate(p.activation, gate, up, how).expand(-1, how.copies, -1)
        out = how.round("hidden", hidden, "down")
    elif p.projections:
        out = torch.cat([_project(p, name, pairs, out, None, how) for name in p.projections], 2)
    if p.weighted:
        weight = how.round("routing_weight", pairs.weight.to(how.dtype)[:, None, None], "weight")
        out = how.round("weighted", out * weight, "down")
    return pairs.by_token(out.expand(-1, how.copies, -1))


def summed(terms: Tensor, how: Arithmetic) -> Tensor:
    """[T, k, copies, H] to the layer's outputs, [T, copies, H]."""
    total = terms[:, 0]
    for choice in range(1, terms.shape[1]):
        total = how.round("partial_sum", total + terms[:, choice], "down")
    return how.round("output", total, "down")


def _project(p: Subject, name: str, pairs: Pairs, v: Tensor, early: Tensor | None, how: Arithmetic) -> Tensor:
    q = p.projections[name]
    operand, place = how.quantized(v, q) if p.fp8_activations else v, None if q.format == "plain" else "weight"
    _, N, K = q.shape
    out, squares = v.new_empty(len(v), how.copies, N), v.new_empty(len(v), 1, N)
    bias = v.new_zeros(len(v), 1, N)
    v2 = v.square().mean(1, keepdim=True)
    for e, (rows, slots) in pairs.experts.items():
        w = reference.weight(q, e).to(how.dtype)
        out[rows], squares[rows] = how.multiply(operand[rows], w, place), v2[rows] @ w.square().T
        for s, group in slots.items() if how.merges_adapters else ():
            if factors := adapter(q, s, e, how.dtype):
                out[group] = how.multiply(v[group], torch.addmm(w, factors[1], factors[0]), "merged_weight")
        if q.bias is not None:
            bias[rows] = q.bias[e]
    out = how.accumulated(how.repeated(out, squares, K, bias, name), squares, K, name)
    out = how.round("product", out, name)
    if q.bias is not None:
        out = how.round(
            "bias", out + how.carried(how.term(f"{name}.bias", bias if early is None else bias * early), K, name), name
        )
    if q.rank and not how.merges_adapters:
        term = how.term(f"{name}.adapter", _adapter_term(name, q, pairs, v, v2, out, how))
        out = how.carried(out, q.rank, f"{name}.b") + term
    return how.round("down" if name == "down" else "gate_up", out, name)


def _adapter_term(
    name: str, q: Projection, pairs: Pairs, v: Tensor, v2: Tensor, base: Tensor, how: Arithmetic
) -> Tensor:
    _, N, K = q.shape
    adapters = list(pairs.adapters(q, how.dtype))
    low, squares = v.new_zeros(*v.shape[:2], q.rank), v.new_zeros(len(v), 1, q.rank)
    for rows, a, _ in adapters:
        low[rows], squares[rows] = v[rows] @ a.T, v2[rows] @ a.square().T
    low = how.accumulated(how.repeated(low, squares, K, None, f"{name}.a"), squares, K, f"{name}.a")
    if name == "down" and how.shrink_parts > 1:
        low = _added_up(low, v, adapters, how)
    low = how.round("shrink", low, f"{name}.a")
    low2 = low.square().mean(1, keepdim=True)
    term, squares = v.new_zeros(*low.shape[:2], N), v.new_zeros(len(v), 1, N)
    for rows, _, b in adapters:
        term[rows], squares[rows] = low[rows] @ b.T, low2[rows] @ b.square().T
    term = how.repeated(term, squares, low2.count_nonzero(2)[:, :, None], base, f"{name}.b")
    return how.round("expand", how.accumulated(term, squares, q.rank, f"{name}.b"), f"{name}.b")


def _added_up(low: Tensor, v: Tensor, adapters: list[tuple[slice, Tensor, Tensor]], how: Arithmetic) -> Tensor:
    """`low` as ranks have it that each round their own slice's product, and then each partial sum."""
    total, rest = torch.zeros_like(low), low
    for part in range(how.shrink_parts - 1):
        own = torch.zeros_like(low)
        for rows, a, _ in adapters:
            own[rows] = v[rows].chunk(how.shrink_parts, 2)[part] @ a.chunk(how.shrink_parts, 1)[part].T
        total, rest = how.round("shrink", total + how.round("shrink", own, "down.a"), "down.a"), rest - own
    return total + how.round("shrink", rest, "down.a")


def _activate(f: Activation, gate: Tensor, up: Tensor, how: Arithmetic) -> Tensor:
    """The formulas of `Activation`, step by step, as a kernel that rounds each step would have them."""

    def step(name: str, value: Tensor) -> Tensor:
        return how.round("activation", value, f"activation.{name}")

    def scaled_gate(factor: float) -> Tensor:
        return step("argument", gate * step("constant", gate.new_full((1, 1, 1), factor)))

    if f.curve == "relu2":
        return step("gated", gate.relu().square()) * up
    if f.curve == "gelu":
        share = step("share", 1 + step("erf", how.approximate(torch.erf(scaled_gate(0.5**0.5))))) / 2
    elif f.curve == "silu":
        share = step("share", how.sigmoid(gate))
    else:
        gate, up = gate.clamp(max=f.limit), step("up", up.clamp(-f.limit, f.limit) + 1)
        share = step("share", how.sigmoid(scaled_gate(f.alpha)))
    return step("gated", gate * share) * up
