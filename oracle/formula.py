"""The oracle's formula, written once against an arithmetic. Values here are [pairs, copies, width].

Exact arithmetic gives the answer, `budget` its variance, `witnesses` what correct kernels return, and the diagnosis
what wrong ones do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.oracle.matmuls import Matmul
from moecheck.oracle.rounding import Contract
from moecheck.oracle.subject import Subject


class Site(NamedTuple):
    """Where a kernel may round. One value that is rounded twice has one `grid`: the second rounding changes nothing."""

    place: str  # of the contract
    grid: str


class Term(NamedTuple):
    """A part of the formula that a kernel may get wrong by itself."""

    projection: str
    kind: str  # "base" for v·Wᵀ, "bias", "adapter", "ranks" for v·Aᵀ, or "expert" for the shared one


ROUTING_WEIGHT, OUTPUT = Site("routing_weight", "weight"), Site("output", "down")
SHARED = Term("shared", "expert")


class Arithmetic:
    """Exact arithmetic. A subclass departs from it, differently in each copy. Values are added with `+`."""

    copies, dtype = 1, torch.float64
    contract: Contract | None = None

    def given(self, exact: Tensor) -> Tensor:
        """From [pairs, width]."""
        return exact[:, None].to(self.dtype)

    def round(self, site: Site, value: Tensor) -> Tensor:
        return value

    def times(self, value: Tensor, weight: Tensor) -> Tensor:
        return value * weight

    def quantize(self, s: Subject, name: str, v: Tensor, early: Tensor | None) -> Tensor:
        """The input of that projection's base matmul, where `v` already has the factor `early`.

        `fp8_activations` names no rule. The truth then has `v` as it is, and a kernel's quantization is noise.
        """
        return reference.quantized(s.projections[name].input_quantization, v)

    def multiply(self, matmul: Matmul, v: Tensor, start: Tensor | None = None, part: int = 0) -> Tensor:
        """A sum of products, for which the accumulator may begin with `start`. `part` tells ranks apart."""
        return matmul((v, torch.bmm))[0]

    def weight_error(self, matmul: Matmul, place: str, v: Tensor) -> Tensor:
        """What rounding the matrices at that place adds to the product. It is asked only under a contract."""
        raise NotImplementedError

    def carried(self, matmul: Matmul, start: Tensor) -> Tensor:
        """`start` after the accumulator of `matmul` has held it."""
        return start

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> Tensor:
        return f.gating(gate, up)

    def round_hidden(self, site: Site, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """A kernel may apply the routing weight here. With the value come the factor applied, and the one still due."""
        return self.round(site, hidden), None, weight

    def term(self, term: Term, value: Tensor) -> Tensor:
        return value

    def add_up(self, site: Site, terms: Tensor) -> Tensor:
        """[rows, n, copies, width] to its sum over n, with each partial sum rounded."""
        total = terms[:, 0]
        for number in range(1, terms.shape[1]):
            total = self.round(site, total + terms[:, number])
        return total


def outputs(s: Subject, how: Arithmetic) -> Tensor:
    """[T, copies, H]"""
    return how.round(OUTPUT, how.add_up(Site("partial_sum", "down"), expert_terms(s, how)))


def expert_terms(s: Subject, how: Arithmetic) -> Tensor:
    """[T, k, copies, H]: each expert's share. A shared expert comes first, as one more."""
    terms = s.by_token(stages(s, how)["share"].expand(-1, how.copies, -1))
    return terms if s.shared is None else torch.cat([how.term(SHARED, expert_terms(s.shared, how)), terms], 1)


def stages(s: Subject, how: Arithmetic) -> dict[str, Tensor]:
    """Each pair's gate, up, hidden and down, as far as `s` has them, and its share of the output."""
    (v, weight), early = _rows(s, how), None
    found = {name: _project(s, name, v, None, how) for name in s.projections if name != "down"}
    if s.activation:
        halves = list(found.values()) or v.split(s.hidden, 2)
        gate, up = halves if len(halves) == 2 else (halves[0], how.given(s.x.new_ones(1, 1)))
        site = Site("hidden", "hidden" if "down" in s.projections else "down")
        if s.weighted == "output":
            v, early, weight = how.round_hidden(site, how.activate(s.activation, gate, up), weight)
        else:
            v = how.round(site, how.activate(s.activation, gate, up))
        found["hidden"] = v
    elif found:
        v = torch.cat([each.expand(-1, how.copies, -1) for each in found.values()], 2)
    if "down" in s.projections:
        v = found["down"] = _project(s, "down", v, early, how)
    if s.weighted == "output":
        v = how.round(Site("weighted", "down"), how.times(v, weight))
    return found | {"share": v}


def exact_input(s: Subject, name: str) -> Tensor:
    """Of that projection, before it is quantized."""
    return stages(s, Arithmetic())["hidden"] if name == "down" and s.activation else _rows(s, Arithmetic())[0]


def _rows(s: Subject, how: Arithmetic) -> tuple[Tensor, Tensor]:
    """Each pair's input and routing weight."""
    v = how.given(s.x[s.pairs[: s.x.ndim - 1]])
    weight = how.round(ROUTING_WEIGHT, how.given(s.topk_weights[s.pairs][:, None]))
    return (how.round(Site("weighted", "input"), how.times(v, weight)) if s.weighted == "input" else v), weight


def _project(s: Subject, name: str, v: Tensor, early: Tensor | None, how: Arithmetic) -> Tensor:
    """`v·Wᵀ + bias + (v·Aᵀ)·Bᵀ`, where `v` already has the factor `early`."""
    q, base, contract = s.projections[name], s.matmuls[name, "weight"], how.contract
    bias = None if q.bias is None else how.given(q.bias[s.local_ids[s.pairs]])
    out = how.multiply(base, how.quantize(s, name, v, early) if base.quantization else v, bias)
    if contract and contract.declares("weight") and q.storage.is_quantized:
        out = out + how.weight_error(base, "weight", v)
    elif contract and contract.declares("decoded") and q.storage.is_decoded_first:
        out = out + how.weight_error(base, "decoded", v)
    if contract and contract.declares("merged_weight") and base.merged:
        out = out + how.weight_error(base.merged, "merged_weight", v)
    out = how.round(Site("product", name), how.term(Term(name, "base"), out))
    if bias is not None:
        bias = how.term(Term(name, "bias"), bias if early is None else how.times(bias, early))
        out = how.round(Site("bias", name), out + how.carried(base, bias))
    if q.rank:
        low = _shrink(s.matmuls[name, "a"], v, contract.shrink_parts if contract and name == "down" else 1, how)
        term = how.multiply(s.matmuls[name, "b"], how.term(Term(name, "ranks"), low), out)
        term = how.term(Term(name, "adapter"), how.round(Site("expand", f"{name}.b"), term))
        out = how.carried(s.matmuls[name, "b"], out) + term
    return how.round(Site("down" if name == "down" else "gate_up", name), out)


def _shrink(a: Matmul, v: Tensor, parts: int, how: Arithmetic) -> Tensor:
    """`v·Aᵀ`. With fully sharded adapters, each of `parts` ranks rounds its own slice's product, and they add up."""
    site = Site("shrink", f"{a.projection}.a")
    if parts == 1:
        return how.round(site, how.multiply(a, v))
    owner = torch.arange(v.shape[2], device=v.device) * parts // v.shape[2]
    each = [how.round(site, how.multiply(a, v * (owner == part), part=part)) for part in range(parts)]
    return how.add_up(site, torch.stack(each, 1))
