"""The directions in which a systematic mistake would move the output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.oracle.formula import Arithmetic, Term, expert_terms
from moecheck.oracle.subject import Subject

_NUDGE = 1 / 16  # small enough to stay on the activation's tangent


@dataclass(frozen=True)
class Directions:
    terms: tuple[Term, ...]  # the adapters' and the biases'
    # [T, n + k, H]: the output; the change as each term grows, and as all adapters do; and each expert's share
    vectors: Tensor
    without_adapters: Tensor  # [T, H]: the change if no adapter were applied
    drifts: Tensor  # [T, n, H]: the change as each base product grows, if it has FP8 inputs and adapters beside it

    def scaled(self, sigma: Tensor) -> Tensor:
        """The vectors over σ [T, H]. With drifts, the adapters' come a second time after the output's, free of those.

        FP8 sums may drift by 0.4%, and one projection's drift also scales the others' adapter terms. What is left of a
        term at right angles to all drifts shows an error in its size three times as well.
        """
        scaled = self.vectors / sigma[:, None]
        if not self.drifts.shape[1]:
            return scaled
        adapters, drifts = scaled[:, 1 : 1 + self.drifts.shape[1]], (self.drifts / sigma[:, None]).nan_to_num(0, 0, 0)
        along = adapters @ drifts.mT @ torch.linalg.pinv(drifts @ drifts.mT, rtol=1e-9, hermitian=True)
        return torch.cat([scaled[:, :1], adapters - along @ drifts, scaled[:, 1:]], 1)


def directions(s: Subject) -> Directions:
    adapters = [Term(name, "adapter") for name, q in s.projections.items() if q.rank]
    terms = (*adapters, *(Term(name, "bias") for name, q in s.projections.items() if q.bias is not None))
    bases = [Term(each.projection, "base") for each in adapters if s.matmuls[each.projection, "weight"].fp8_inputs]
    shares = expert_terms(s, _Nudged((*terms, *bases)))
    outputs = shares.sum(1)
    changes = outputs[:, 1:] - outputs[:, :1]
    slopes, drifts = (changes[:, :-1] / _NUDGE).split([len(terms), len(bases)], 1)
    if len(adapters) > 1:  # a wrong scale is mostly that of all of an adapter's terms, and shows more in their sum
        slopes = torch.cat([slopes, slopes[:, : len(adapters)].sum(1, keepdim=True)], 1)
    return Directions(terms, torch.cat([outputs[:, :1], slopes, shares[:, :, 0]], dim=1), changes[:, -1], drifts)


class _Nudged(Arithmetic):
    """The first copy is exact, the last has no adapters, and each one between has one term a little larger."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.copies, self._terms = len(terms) + 2, terms

    def quantize(self, s: Subject, name: str, v: Tensor, early: Tensor | None) -> Tensor:
        """A nudge passes straight through, as it does on average: the codes that it flips are no direction."""
        coded = super().quantize(s, name, v, early)
        return coded if v.shape[1] == 1 else torch.cat([v[:, :-1] + (coded - v)[:, :1], coded[:, -1:]], 1)

    def term(self, term: Term, value: Tensor) -> Tensor:
        if term not in self._terms:
            return value
        gains = [1.0, *(1 + _NUDGE * (term == other) for other in self._terms), float(term.kind != "adapter")]
        return value * value.new_tensor(gains)[:, None]
