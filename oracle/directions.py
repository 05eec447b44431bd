"""The directions in which a systematic mistake would move the output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.oracle.copies import Arithmetic, expert_terms
from moecheck.oracle.pairs import Pairs
from moecheck.oracle.pieces import Subject

_NUDGE = 1 / 16  # small enough to stay on the activation's tangent


@dataclass(frozen=True)
class Directions:
    names: tuple[str, ...]  # "output", then terms such as "down.adapter"
    vectors: Tensor  # [T, names + k, H]: the change for each named part scaled up, then each expert's share
    without_adapters: Tensor  # [T, H]: the change if no adapter were applied


def directions(p: Subject, pairs: Pairs) -> Directions:
    names = [f"{name}.adapter" for name, q in p.projections.items() if q.rank]
    adapted = len(names)
    names += [f"{name}.bias" for name, q in p.projections.items() if q.bias is not None]
    terms = expert_terms(p, pairs, _Nudged(names))
    outputs = terms.sum(1)
    changes = outputs[:, 1:] - outputs[:, :1]
    slopes = changes[:, :-1] / _NUDGE
    if adapted > 1:  # a wrong scale is mostly that of all of an adapter's terms, and shows more in their sum
        names.append("adapters")
        slopes = torch.cat([slopes, slopes[:, :adapted].sum(1, keepdim=True)], 1)
    vectors = torch.cat([outputs[:, :1], slopes, terms[:, :, 0]], dim=1)
    return Directions(("output", *names, *["shared"] * bool(p.shared)), vectors, changes[:, -1])


class _Nudged(Arithmetic):
    """The first copy is exact, the last has no adapters, and each one between has one term a little larger."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(len(names) + 2, torch.float64)
        self.names = names

    def term(self, name: str, value: Tensor) -> Tensor:
        gains = [1.0, *(1 + _NUDGE * (name == other) for other in self.names), float(not name.endswith(".adapter"))]
        return value * value.new_tensor(gains)[:, None]
