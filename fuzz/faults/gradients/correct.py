"""Training kernels that are right, and round each in its own way."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem, Projection
from moecheck.fuzz.faults.gradients.trainer import Group, Saved, Sums, Trainer, pulled_back


class Stepwise(Trainer):
    """Rounds wherever it may, as eager torch does, each step of the activation's slope too."""

    rounds = frozenset(USUAL_PLACES)

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        found = pulled_back(f.gating, *(each.to(self.dtype) for each in (gate, up, d_hidden)))
        return tuple(each.float() for each in found)


class Recomputing(Trainer):
    """Saves nothing, and works gate and up out again without rounding them. It declares so."""

    rounds = frozenset({"shrink", "hidden", "down"})
    precision = Precision(rounds)

    def restored(self, p: Problem, group: Group, saved: Saved) -> Saved:
        return self.expert(p, group)


class WeightingLast(Trainer):
    """Keeps no output of down: it applies the routing weight at the activation, and finds its gradient there."""

    def group_back(self, p: Problem, group: Group, saved: Saved, incoming: Tensor, sums: Sums) -> None:
        weights, hidden = self.weights(p, group), saved.inputs["down"]
        of_down = Saved({"down": self.round("hidden", hidden * weights)})
        if "down" in saved.shrunk:
            of_down.shrunk["down"] = self.round("shrink", saved.shrunk["down"] * weights)
        without_bias = {name: each for name, each in sums.items() if name != "down.bias"}
        d_hidden = self.round("hidden", self.project_back(p, "down", group, of_down, incoming, without_bias))
        of_bias = 0 if p.down.bias is None else incoming @ p.down.bias[group.expert].float()
        sums["topk_weights"][group.token, group.choice] = (d_hidden * hidden).sum(1) + of_bias
        if "down.bias" in sums:
            sums["down.bias"][group.expert] += (incoming * weights).sum(0)
        self.firsts_back(p, group, saved, d_hidden * weights, sums)


class Atomics(Trainer):
    """Adds each pair to a weight's gradient, and each expert to that of x, in the dtype of x. It declares so."""

    rounds = Trainer.rounds | {"partial_sum"}
    precision = replace(Trainer.precision, backward={"gradient_sum"})

    def add_outer(self, sums: Sums, name: str, at: tuple[int, ...], left: Tensor, right: Tensor) -> None:
        for pair in range(len(left)):
            sums[name][at] = (sums[name][at] + torch.outer(left[pair], right[pair])).to(self.dtype)


class StepwiseWeightingLast(Stepwise, WeightingLast):
    """Both of those."""


class Autograd(Trainer):
    """No backward pass of its own: torch differentiates an eager loop in the dtype of x."""

    def __call__(self, p: Problem) -> Tensor:
        def project(q: Projection, group: Group, v: Tensor) -> Tensor:
            bias = None if q.bias is None else q.bias[group.expert]
            out = torch.nn.functional.linear(v, q.dense(group.expert).to(v.dtype), bias)
            factors = self.factors(q, group)
            return out + v @ factors[0].T.to(v.dtype) @ factors[1].T.to(v.dtype) if factors else out

        out = torch.zeros_like(p.x)
        for group in self.groups(p):
            x = p.x[group.token]
            hidden = p.activation(None if p.gate is None else project(p.gate, group, x), project(p.up, group, x))
            out = out.index_add(0, group.token, project(p.down, group, hidden) * self.weights(p, group).to(x.dtype))
        return out


CORRECT: dict[str, type[Trainer]] = {
    "trainer": Trainer,
    "stepwise-trainer": Stepwise,
    "recomputing-trainer": Recomputing,
    "weighting-last-trainer": WeightingLast,
    "stepwise-weighting-last-trainer": StepwiseWeightingLast,
    "autograd-trainer": Autograd,
    "atomics-trainer": Atomics,
}
