"""The layer's backward pass, written once against an arithmetic. Values are [copies, pairs, width].

A gradient is held as rows. Those of x and the routing weights have a row for each token. Those of a factor have one for
each slot and expert, and those of a base weight or bias one for each expert.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.backward import BackwardProblem
from moecheck.core.chunks import BUDGET_ELEMENTS
from moecheck.core.problem import Problem

TIED_A = "gate.lora_a + up.lora_a"  # with `shared_a` they are one tensor, and only their sum has a meaning
PullBack = Callable[[Tensor], tuple[Tensor, Tensor]]  # from the gradient of the activation to those of gate and up


class Selection(NamedTuple):
    """The tokens and the local experts whose rows are wanted, each ascending."""

    tokens: Tensor
    experts: Tensor


class Rows(NamedTuple):
    numbers: Tensor  # [n]: a token, `slot · E_local + expert`, or an expert
    values: Tensor  # [copies, n, width]


class Exact:
    """A subclass departs from it, differently in each copy. Roundings on one `grid` are the same rounding."""

    copies, dtype = 1, torch.float64

    def round(self, place: str, grid: str, value: Tensor) -> Tensor:
        return value

    def matrices(self, p: Problem, name: str, expert: int, slot: int, back: bool) -> Iterator[Tensor]:
        """A base weight as the kernel uses it, some rows at a time, for all copies or for each. `back` transposes."""
        weight = p.projections[name].dense(expert).to(self.dtype)
        yield weight.T if back else weight

    def multiply(self, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
        """`v·Mᵀ` for each group's `(v, M)`, joined along the pairs."""
        return torch.cat([(v @ matrix.mT).expand(self.copies, -1, -1) for v, matrix in parts], 1)

    def summed(self, total: Tensor, squares: Tensor, terms: int) -> Tensor:
        """A finished sum of so many products. `squares` is the sum of their squares."""
        return total

    def over_pairs(self, total: Tensor, squares: Tensor, pairs: int) -> Tensor:
        """Likewise, for a weight's gradient."""
        return total

    def through_merged(self, gradient: Tensor, factor: Tensor) -> Tensor | float:
        """What a factor's gradient gains if it is worked out as `gradient·factorᵀ`, from that of W + B·A."""
        return 0

    @property
    def merges(self) -> bool:
        return False

    def weighting(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The routing weight as two factors: one for the activation's result, and one for down's."""
        return torch.ones_like(weight), weight

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> tuple[Tensor, PullBack]:
        return differentiated(f.gating, gate, up)

    def term(self, name: str, value: Tensor) -> Tensor:
        """A part of the formula that a kernel may get wrong by itself."""
        return value

    def incoming(self, gradient: Tensor, token: Tensor, choice: Tensor) -> Tensor:
        return gradient


def differentiated(function: Callable[[Tensor, Tensor], Tensor], gate: Tensor, up: Tensor) -> tuple[Tensor, PullBack]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in torch.broadcast_tensors(gate, up)]
        result = function(leaves[0], leaves[1])

    def pull_back(gradient: Tensor) -> tuple[Tensor, Tensor]:
        if not result.requires_grad:  # a mistake may leave it no slope
            return torch.zeros_like(result), torch.zeros_like(result)
        d_gate, d_up = torch.autograd.grad(result, leaves, gradient.expand_as(result), materialize_grads=True)
        return d_gate, d_up

    return result.detach(), pull_back


@dataclass(frozen=True, eq=False)
class _Pairs:
    """Some pairs in the order of their groups. A group is those of one expert and slot."""

    p: Problem
    how: Exact
    token: Tensor
    choice: Tensor
    groups: list[tuple[int, int]]
    sizes: list[int]

    def by_group(self, value: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        return ((e, slot, part) for (e, slot), part in zip(self.groups, value.split(self.sizes, 1), strict=True))

    def base(self, name: str, v: Tensor, back: bool = False) -> Tensor:
        def product(expert: int, slot: int, part: Tensor) -> Tensor:
            pieces = self.how.matrices(self.p, name, expert, slot, back)
            products = [self.how.multiply([(part, each)]) for each in pieces]
            return products[0] if len(products) == 1 else torch.cat(products, 2)

        return torch.cat([product(*group) for group in self.by_group(v)], 1)

    def factor(self, stacked: Tensor, v: Tensor) -> Tensor:
        """Zeros for the pairs with no adapter."""
        parts = [(part, stacked[slot, e].to(v.dtype) * (slot >= 0)) for e, slot, part in self.by_group(v)]
        return self.how.multiply(parts)

    def bias(self, name: str) -> Tensor | float:
        if (bias := self.p.projections[name].bias) is None:
            return 0
        experts = torch.tensor([e for e, _ in self.groups], device=bias.device)
        return bias[experts.repeat_interleave(experts.new_tensor(self.sizes))].to(self.how.dtype)


class _Outer(NamedTuple):
    """A weight's gradient is the sum over pairs of `leftᵀ·right`."""

    left: Tensor
    right: Tensor


def _forward(pairs: _Pairs, name: str, v: Tensor, early: Tensor | float = 1) -> tuple[Tensor, Tensor | None]:
    """The projection of `v`, which already has the factor `early`, and `v·Aᵀ`."""
    q, how, low = pairs.p.projections[name], pairs.how, None
    out = how.round("product", name, pairs.base(name, v))
    out = how.round("bias", name, out + how.term(f"{name}'s bias", out.new_ones(())) * pairs.bias(name) * early)
    if q.lora_a is not None and q.lora_b is not None and q.lora_a.numel():
        low = how.round("shrink", f"{name}.a", pairs.factor(q.lora_a, v))
        out = out + how.term(f"{name}'s adapter", how.round("expand", f"{name}.b", pairs.factor(q.lora_b, low)))
    return how.round("down" if name == "down" else "gate_up", name, out), low


def _backward(
    pairs: _Pairs, name: str, v: Tensor, low: Tensor | None, d_out: Tensor, outers: dict[str, _Outer]
) -> Tensor:
    """The gradient of `v`. What the projection's own gradients are made of goes into `outers`."""
    q, how = pairs.p.projections[name], pairs.how
    outers[f"{name}.weight"] = _Outer(d_out, v)
    d_v = how.term(f"back through {name}'s weight", how.round("product", f"d {name}", pairs.base(name, d_out, True)))
    if low is not None and q.lora_a is not None and q.lora_b is not None:
        d_low = how.round("shrink", f"d {name}.b", pairs.factor(q.lora_b.mT, d_out))
        outers[f"{name}.lora_b"], outers[f"{name}.lora_a"] = _Outer(d_out, low), _Outer(d_low, v)
        term = how.round("expand", f"d {name}.a", pairs.factor(q.lora_a.mT, d_low))
        d_v = d_v + how.term(f"back through {name}'s adapter", term)
    return how.round("hidden" if name == "down" else "down", f"d {name}", d_v)


def _of_pairs(pairs: _Pairs, grad_output: Tensor) -> tuple[Tensor, Tensor, dict[str, _Outer]]:
    """Each pair's share of the gradient of x, the gradient of its routing weight, and the parts of all others."""
    p, how, outers = pairs.p, pairs.how, dict[str, _Outer]()
    x, incoming = p.x[pairs.token][None].to(how.dtype), grad_output[pairs.token][None].to(how.dtype)
    incoming = how.incoming(incoming, pairs.token, pairs.choice)
    weight = how.round(
        "routing_weight", "weight", p.topk_weights[pairs.token, pairs.choice][None, :, None].to(how.dtype)
    )
    v = how.round("weighted", "input", x * weight) if p.weight_on_input else x
    early, late = how.weighting(torch.ones_like(weight) if p.weight_on_input else weight)

    firsts = {name: _forward(pairs, name, v) for name in p.projections if name != "down"}
    gate, up = (firsts["gate"][0], firsts["up"][0]) if p.gate else (firsts["up"][0], v.new_ones(()))
    activated, pull_back = how.activate(p.activation, gate, up)
    hidden = how.round("hidden", "hidden", activated * early)
    down, low = _forward(pairs, "down", hidden, early)

    d_down = how.round("weighted", "d weighted", incoming * late)
    d_hidden = _backward(pairs, "down", hidden, low, d_down, outers)
    outers["down.bias"] = _Outer(d_down, early)
    d_firsts = pull_back(how.round("hidden", "d down", d_hidden * early))
    d_v = torch.zeros_like(v)
    for (name, (_, low)), d_out in zip(firsts.items(), d_firsts, strict=False):
        rounded = how.round("gate_up", f"d {name}.out", d_out)
        outers[f"{name}.bias"] = _Outer(rounded, torch.ones_like(early))
        d_v = d_v + _backward(pairs, name, v, low, rounded, outers)
    d_v = how.round("down", "d x", d_v)

    if p.weight_on_input:
        return how.round("weighted", "d x", d_v * weight), _dot(how, d_v, x), outers
    from_down = _dot(how, incoming, down)
    if (early == 1).all():
        return d_v, from_down, outers
    # A kernel that weights the activation's result finds that gradient there, and from the bias.
    from_bias = _dot(how, incoming, torch.zeros_like(incoming) + pairs.bias("down"))
    from_hidden = _dot(how, d_hidden, how.round("hidden", "hidden", activated)) + from_bias
    return d_v, torch.where(early == 1, from_down, from_hidden), outers


def _dot(how: Exact, a: Tensor, b: Tensor) -> Tensor:
    products = how.round("weighted", "d weight", a * b)
    return how.summed(products.sum(2, keepdim=True), products[:1].square().sum(2, keepdim=True), a.shape[2])


def gradients(b: BackwardProblem, chosen: Selection, how: Exact) -> dict[str, Rows]:
    """The rows of the chosen tokens, and those of the chosen experts to which any pair adds."""
    p, C = b.layer, how.copies
    place = torch.full((p.tokens,), -1, device=p.x.device)
    place[chosen.tokens] = torch.arange(len(chosen.tokens), device=p.x.device)
    d_x = p.x.new_zeros(C, len(chosen.tokens), p.top_k, p.hidden, dtype=how.dtype)
    d_weights, sums = d_x.new_zeros(C, len(chosen.tokens), p.top_k), _Sums(b, how, set(chosen.experts.tolist()))
    for pairs in _chunks(p, chosen, how):
        shares, of_weights, outers = _of_pairs(pairs, b.grad_output)
        wanted = place[pairs.token] >= 0
        d_x[:, place[pairs.token][wanted], pairs.choice[wanted]] = shares[:, wanted]
        d_weights[:, place[pairs.token][wanted], pairs.choice[wanted]] = of_weights[:, wanted, 0]
        sums.add(pairs, outers)

    terms = list(d_x.unbind(2))
    if (shared := p.shared_layer()) is not None:
        no_experts = Selection(chosen.tokens, chosen.experts[:0])
        terms.append(gradients(replace(b, layer=shared, base_gradients=False), no_experts, how)["x"].values)
    total = functools.reduce(lambda so_far, term: how.round("partial_sum", "d x", so_far + term), terms)
    found = sums.finished() | {
        "x": Rows(chosen.tokens, how.round("output", "d x", total)),
        "topk_weights": Rows(chosen.tokens, how.round("routing_weight", "d weights", d_weights)),
    }
    if p.shared_a and "gate.lora_a" in found and "up.lora_a" in found:
        gate, up = found.pop("gate.lora_a"), found.pop("up.lora_a")
        found[TIED_A] = Rows(up.numbers, how.round("output", TIED_A, gate.values + up.values))
    return found


def _chunks(p: Problem, chosen: Selection, how: Exact) -> Iterator[_Pairs]:
    ids, slots = reference.local_ids(p.topk_ids, p.expert_map), reference.token_slots(p.token_slot, p.slot_enabled)
    needed = torch.isin(ids, chosen.experts)
    needed[chosen.tokens] = ids[chosen.tokens] >= 0
    token, choice = torch.where(needed)
    keys, order = (ids[token, choice] * (p.slots + 1) + slots[token] + 1).sort(stable=True)
    step = max(1, BUDGET_ELEMENTS[p.x.device.type] // (how.copies * max(p.hidden, p.intermediate, p.rank)))
    for start in range(0, len(keys), step):
        distinct, sizes = keys[start : start + step].unique_consecutive(return_counts=True)
        groups = [(key // (p.slots + 1), key % (p.slots + 1) - 1) for key in distinct.tolist()]
        part = order[start : start + step]
        yield _Pairs(p, how, token[part], choice[part], groups, sizes.tolist())


class _Sums:
    """The gradients of weights, as their pairs come in."""

    def __init__(self, b: BackwardProblem, how: Exact, experts: set[int]) -> None:
        self._p, self._how, self._experts = b.layer, how, experts
        self._names = [name for name in b.leaves if "." in name]
        # By name and row: the sum, that of its terms' squares, and their number.
        self._sums: dict[str, dict[int, list[Tensor]]] = defaultdict(dict)
        self._merged: dict[tuple[str, int], Tensor] = {}  # the gradient of W + B·A

    def add(self, pairs: _Pairs, outers: dict[str, _Outer]) -> None:
        for name in (name for name in self._names if name in outers):
            projection, _, part = name.partition(".")
            merged = outers[f"{projection}.weight"] if self._how.merges and part == "lora_a" else None
            start = 0
            for (e, slot), size in zip(pairs.groups, pairs.sizes, strict=True):
                rows, start = slice(start, start + size), start + size
                if e not in self._experts or (slot < 0 and "lora" in part):
                    continue
                left, right = (each[:, rows] for each in outers[name])
                row = slot * self._p.local_experts + e if "lora" in part else e
                new = [left.mT @ right, left[:1].square().mT @ right[:1].square(), left.new_tensor(size)]
                old = self._sums[name].get(row)
                self._sums[name][row] = new if old is None else [a + b for a, b in zip(old, new, strict=True)]
                if merged:
                    whole = merged.left[0, rows].T @ merged.right[0, rows]
                    self._merged[projection, row] = whole + self._merged.get((projection, row), 0)

    def finished(self) -> dict[str, Rows]:
        found = {}
        for name, rows in self._sums.items():
            values = [self._finished(name, row, *rows[row]).flatten(1) for row in sorted(rows)]
            numbers = torch.tensor(sorted(rows), device=self._p.x.device)
            found[name] = Rows(numbers, self._how.round("output", f"d {name}", torch.stack(values, 1)))
        return found

    def _finished(self, name: str, row: int, total: Tensor, squares: Tensor, pairs: Tensor) -> Tensor:
        (projection, _, part), how = name.partition("."), self._how
        total = how.over_pairs(total.expand(how.copies, -1, -1), squares, int(pairs))
        if (whole := self._merged.get((projection, row))) is None or "lora" not in part:
            return total
        q, at = self._p.projections[projection], divmod(row, self._p.local_experts)
        assert q.lora_a is not None
        assert q.lora_b is not None
        if part == "lora_b":
            return total + how.through_merged(whole, q.lora_a[at].to(how.dtype))
        return (total.mT + how.through_merged(whole.T, q.lora_b[at].to(how.dtype).T)).mT
