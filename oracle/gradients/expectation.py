"""The verdict on a layer's gradients."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.backward import OF_TOKENS, BackwardProblem, Gradients
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.gradients import sampling
from moecheck.oracle.gradients.diagnosis import describe_rows, explain
from moecheck.oracle.gradients.formula import TIED_A, Exact, Selection, gradients
from moecheck.oracle.gradients.limits import Limits
from moecheck.oracle.gradients.witnesses import Witnesses
from moecheck.oracle.rounding import Contract
from moecheck.oracle.verdict import Verdict

_MOST_CONFIRMED = 2**24  # products. Past these the reference is too slow to be asked about a failure


def judge_gradients(
    problem: Problem, grad_output: Tensor, found: Gradients, precision: Precision | None = None
) -> Verdict:
    """`found` has the gradients of `x`, `topk_weights` and the factors, under names such as `up.lora_a`.

    If it has one of a base weight or bias, it owes all of those.
    """
    if not isinstance(found, Mapping):
        raise InputError(f"the gradients must be a dict from names such as up.lora_a; got a {type(found).__name__}")
    has_base = any(str(name).endswith((".weight", ".bias")) for name in found)
    if problem.gate is not None and problem.gate.lora_a is not None and problem.gate.lora_a is problem.up.lora_a:
        problem, found = replace(problem, shared_a=True), _counted_once(found)
    b = BackwardProblem(problem, grad_output, has_base)
    if strangers := sorted(map(str, found.keys() - b.leaves.keys())):
        raise InputError(f"{strangers[0]!r:.60} is none of the problem's {', '.join(b.leaves)}")
    return expect_gradients(b, precision).judge(found)


def _counted_once(found: Gradients) -> Gradients:
    """The `grad` of a tensor that is the A of both gate and up may be given under both names."""
    of_gate, of_up = found.get("gate.lora_a"), found.get("up.lora_a")
    is_repeated = isinstance(of_gate, Tensor) and _is_like(of_up, of_gate) and torch.equal(of_gate, of_up)  # type: ignore[arg-type]
    return {**found, "up.lora_a": None} if is_repeated else found


@torch.inference_mode(False)
@torch.no_grad()
def expect_gradients(b: BackwardProblem, precision: Precision | None = None) -> "GradientExpectation":
    if b.layer.x.dtype not in TORCH_DTYPES.values():
        raise InputError(f"the truth is float64, so x must be one of {', '.join(TORCH_DTYPES)}; got {b.layer.x.dtype}")
    b.layer.check_indices()
    truth = _as_rows(b, {})
    is_used = {name: each.new_zeros(len(each), dtype=torch.bool) for name, each in truth.items()}
    for name, rows in gradients(b, sampling.everything(b), Exact()).items():
        truth[name][rows.numbers], is_used[name][rows.numbers] = rows.values[0], True
    is_local = reference.local_ids(b.layer.topk_ids, b.layer.expert_map) >= 0
    owed = {name: each[:, None] for name, each in is_used.items()}
    owed |= {"topk_weights": is_local, "x": is_local.any(1, keepdim=True) | (b.layer.shared is not None)}
    return GradientExpectation(b, Contract((precision or Precision()).in_backward, b.layer.x.dtype), truth, owed)


def _is_like(given: object, leaf: Tensor) -> bool:
    dtypes = (leaf.dtype, torch.promote_types(leaf.dtype, torch.float32), torch.float64)
    return (
        isinstance(given, Tensor) and (given.shape, given.device) == (leaf.shape, leaf.device) and given.dtype in dtypes
    )


def _as_rows(b: BackwardProblem, found: Gradients) -> dict[str, Tensor]:
    """In float64, with zeros for any that is missing."""
    rows = {}
    for name, leaf in b.leaves.items():
        given = torch.zeros_like(leaf) if (given := found.get(name)) is None else given.detach().to_dense()
        lead = 2 if "lora" in name else 1
        rows[name] = given.double().reshape(leaf.shape[:lead].numel(), leaf.shape[lead:].numel())
    if b.layer.shared_a and "gate.lora_a" in rows and "up.lora_a" in rows:
        tied = rows["gate.lora_a"] + rows.pop("up.lora_a")
        return dict((TIED_A, tied) if name == "gate.lora_a" else (name, each) for name, each in rows.items())
    return rows


@dataclass(frozen=True, eq=False)
class GradientExpectation:
    """On a large problem the witnesses examine an even sample of the rows, and then those with the largest errors."""

    problem: BackwardProblem
    contract: Contract
    truth: dict[str, Tensor]  # [rows, width], in the order of the backward pass
    owed: dict[str, Tensor]  # false where no pair adds to it, so that it must be exactly zero

    @torch.inference_mode(False)
    @torch.no_grad()
    def judge(self, found: Gradients, diagnose: bool = True) -> Verdict:
        if (fault := self._malformed(found)) is not None:
            return fault
        rows = _as_rows(self.problem, found)
        if not all(each.is_finite for each in self._sample[1].values()):
            return Verdict("inconclusive", "a correct kernel's gradients may overflow", code="may overflow")
        verdict = self._examined(rows, *self._sample, diagnose)
        if verdict and self._is_sampled:
            suspects = sampling.most_suspect(self.problem, self._relative_errors(rows), self._sample[0])
            limits = self._limits(suspects)
            if not all(each.is_finite for each in limits.values()):
                return Verdict("inconclusive", "a correct kernel's gradients may overflow", code="may overflow")
            # They were picked for their large errors, so a test that pools them would be biased.
            other = self._examined(rows, suspects, limits, diagnose, pools=False)
            verdict = max(verdict, other, key=lambda each: each.budget_used or 0)
            verdict = replace(verdict, sampled=len(self._sample[0].tokens) + len(suspects.tokens))
        if verdict and (stray := self._stray(rows)) is not None:
            return stray
        if verdict and self._blind_to:
            reason = f"zeros would pass as the gradient of {self._blind_to}, which is smaller than its rounding"
            return replace(verdict, status="inconclusive", reason=reason)
        if verdict and self._has_b_of_zeros:
            reason = "B is zero, so any kernel gives A a gradient of zero. Give lora_b other values"
            return replace(verdict, status="inconclusive", reason=reason)
        return verdict

    @property
    def _has_b_of_zeros(self) -> bool:
        """As at the first step of training. A projection whose A is zero too has no adapter, beside others that do."""
        leaves = self.problem.leaves
        used = [name for name in leaves if name.endswith("lora_b") and self.owed[name].any()]
        adapted = [name for name in used if leaves[name.replace("lora_b", "lora_a")].any()] or used
        return any(not leaves[name].any() for name in adapted)

    @functools.cached_property
    def _sample(self) -> tuple[Selection, dict[str, Limits]]:
        p = self.problem.layer
        orders = (sampling.spread(count, p.x.device) for count in (p.tokens, p.local_experts))
        chosen = sampling.affordable(self.problem, *orders)
        return chosen, self._limits(chosen)

    @property
    def _is_sampled(self) -> bool:
        chosen, p = self._sample[0], self.problem.layer
        return len(chosen.tokens) < p.tokens or len(chosen.experts) < p.local_experts

    def _limits(self, chosen: Selection) -> dict[str, Limits]:
        witnessed, limits = gradients(self.problem, chosen, Witnesses(self.contract, chosen.tokens.device)), {}
        for name in (name for name in self.truth if name in witnessed and witnessed[name].values.numel()):
            numbers, values = witnessed.pop(name)
            truth = self.truth[name][numbers]
            least = self.contract.variance("routing_weight" if name == "topk_weights" else "output", truth.square())
            limits[name] = Limits.of(numbers, truth, values, least.sqrt(), len(self.truth[name]))
        return limits

    @functools.cached_property
    def _blind_to(self) -> str:
        owing = ((name, each) for name, each in self._sample[1].items() if each.truth.any())
        return next((name for name, each in owing if each.used(torch.zeros_like(each.truth)) <= 1), "")

    def _malformed(self, found: Gradients) -> Verdict | None:
        """Autograd gives no gradient to what was never used, and that is right."""
        leaves = self.problem.leaves
        for name, leaf in leaves.items():
            if (given := found.get(name)) is not None and not _is_like(given, leaf):
                wanted = f"a tensor of shape {list(leaf.shape)} on {leaf.device}, in {leaf.dtype} or wider"
                return Verdict("fail", f"The gradient of {name} must be {wanted}.", "form", cause="form", output=name)
        absent = [name for name in self.truth if all(found.get(each) is None for each in name.split(" + "))]
        if missing := [name for name in absent if self.truth[name].any()]:
            reason = f"No gradient reached {', '.join(missing)}. `detach`, `data` and `nn.Parameter` each cut the link."
            return Verdict("fail", reason, "missing", cause="no gradient", output=missing[0])
        return None

    def _stray(self, rows: dict[str, Tensor]) -> Verdict | None:
        for name, values in rows.items():
            if (is_stray := ((values != 0) & ~self.owed[name]).any(1)).any():
                where = describe_rows(self.problem.layer, name, torch.where(is_stray)[0])
                what = "not zero" if values[is_stray].isfinite().all() else "not finite"
                reason = f"The gradient of {name} is {what} where no pair adds to it: for {where}."
                return Verdict("fail", reason, "unused", cause="unused gradient", output=name)
        return None

    def _relative_errors(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """A row that cancels by chance has the error of its neighbours, so their median counts too."""
        found = {}
        for name, truth in ((name, each) for name, each in self.truth.items() if each.numel()):
            sizes = truth.norm(dim=1)
            usual = sizes[sizes > 0].median().nan_to_num(1)
            found[name] = ((rows[name] - truth).norm(dim=1) / (sizes + usual)).nan_to_num(torch.inf)
        return found

    def _examined(
        self, rows: dict[str, Tensor], chosen: Selection, limits: dict[str, Limits], diagnose: bool, pools: bool = True
    ) -> Verdict:
        ratios = {name: each.ratios(rows[name][each.numbers]) for name, each in limits.items()}
        used = {name: max(each.pooled * pools, float(each.rows.max())) for name, each in ratios.items()}
        verdict = Verdict(
            "pass",
            max_z=max((float(each.z.abs().max()) for each in ratios.values()), default=0.0),
            rms_z=max((float(each.z.square().mean().sqrt()) for each in ratios.values()), default=0.0),
            budget_used=max(used.values(), default=0.0),
        )
        if not (wrong := [name for name in used if used[name] > 1]):
            return verdict
        if (stray := self._stray(rows)) is not None:
            return replace(stray, budget_used=verdict.budget_used)
        name, own = wrong[0], limits[wrong[0]]
        is_wrong = ratios[name].rows > 1 if (ratios[name].rows > 1).any() else ratios[name].rows >= 0
        self._require_reference(name, own)
        where = describe_rows(self.problem.layer, name, own.numbers[is_wrong])
        reason = f"The gradient of {name} is wrong ({used[name]:.3g}× the rounding budget) for {where}."
        others = f" So are those of {', '.join(wrong[1:])}." if wrong[1:] else " The others are right."
        tokens = tuple(own.numbers[is_wrong].tolist()) if name in OF_TOKENS else ()
        verdict = replace(verdict, status="fail", reason=reason + others, test="gradient", tokens=tokens, output=name)
        if not diagnose:
            return verdict
        cause, sentence = explain(self.problem, chosen, name, own, is_wrong, rows[name][own.numbers], self.truth)
        return replace(verdict, reason=f"{verdict.reason} {sentence}", cause=cause, explanation=sentence)

    def _require_reference(self, name: str, limits: Limits) -> None:
        """The truth comes from the oracle's own formula. No kernel is blamed unless autograd agrees with that."""
        p = self.problem.layer
        if (p.tokens * p.top_k + p.local_experts * (p.slots + 1)) * p.hidden * p.intermediate <= _MOST_CONFIRMED:
            gap = _as_rows(self.problem, reference.gradients(self.problem))[name][limits.numbers] - limits.truth
            if (gap.abs() > limits.sigma / 16).any():
                raise RuntimeError("the oracle's backward pass departs from the reference")
