"""The measurements of the gradients' oracle, one piece of work at a time."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.operation import Operation
from moecheck.core.precision import Precision
from moecheck.fuzz.faults.gradients import CORRECT, FAULTS
from moecheck.fuzz.faults.gradients.trainer import Trainer
from moecheck.fuzz.faults.measuring import ORACLE, Judgement, Sighting
from moecheck.fuzz.faults.sampling import FAMILIES, ORDINARY, random_case
from moecheck.harness.guards import PoisonedAllocations
from moecheck.harness.run_case import Check, prepare_check, try_case
from moecheck.inputs.generate import backward_problem, generate
from moecheck.oracle.gradients import expect_gradients
from moecheck.records.result import Result

Gradients = dict[str, Tensor | None]


def _liger(found: Tensor, truth: Tensor) -> bool:
    return torch.allclose(found, truth, atol=3e-3, rtol=1e-2)


def _within_a_tenth(found: Tensor, truth: Tensor) -> bool:
    return bool((found - truth).norm() <= 0.1 * truth.norm())


def _not_zero(found: Tensor, truth: Tensor) -> bool:
    return bool(found.isfinite().all() and (found.any() or not truth.any()))


# Each accepts one gradient, and is applied in those dtypes. Liger's test has no backward pass in 16 bits.
RULES: dict[str, tuple[Callable[[Tensor, Tensor], bool], tuple[str, ...]]] = {
    "Liger": (_liger, ("float32",)),
    "Liger, 16 bits": (_liger, ("float32", "float16", "bfloat16")),
    "within 10%": (_within_a_tenth, ("float32", "float16", "bfloat16")),
    "not zero": (_not_zero, ("float32", "float16", "bfloat16")),
}


def on_cases(name: str, cases: tuple[Case, ...], device: str) -> list[Result]:
    """What `moecheck check --backward` would say of that fault, case by case."""
    return [try_case(case, FAULTS[name].target, functools.partial(_check, device=device)) for case in cases]


@functools.lru_cache(maxsize=256)
def _check(case: Case, operation: Operation, device: str) -> Check:
    return prepare_check(case, operation, device)


def backward_case(seed: int, family: str = ORDINARY) -> Case:
    """The forward pass's random case. One in three has another activation, and one in seven trains the base."""
    case = replace(random_case(seed, family), fp8_activations=False, indices="int32", backward=True)
    if case.weight_format not in Trainer.supports.weight_formats:
        case = replace(case, weight_format="plain")
    if seed % 3 == 0:
        case = replace(case, activation=ALL_ACTIVATIONS[seed // 3 % len(ALL_ACTIVATIONS)])
    return replace(case, base_gradients=seed % 7 == 0 and case.weight_format == "plain")


def _gradients(layer: Any, b: BackwardProblem) -> Gradients:
    own = replace(b, grad_output=b.grad_output.clone()).with_leaves(lambda leaf: leaf.clone().requires_grad_())
    with PoisonedAllocations():
        return own.differentiate(layer(own.layer))[1]


def on_random_case(seed: int, names: tuple[str, ...], device: str) -> list[Sighting]:
    """Every rule's word on the correct kernels' gradients, and on each fault's if they differ from the right ones."""
    case = backward_case(seed)
    b = backward_problem(case, generate(case, device))
    truth, expectation = reference.gradients(b), functools.cache(lambda precision: expect_gradients(b, precision))

    def filled(found: Gradients) -> dict[str, Tensor]:
        return {name: truth[name] * 0 if each is None else each.double() for name, each in found.items()}

    def rejections(layer: Any, found: Gradients) -> frozenset[Any]:
        judges = {ORACLE} if expectation(layer.precision).judge(found, diagnose=False).status == "fail" else set()
        for rule, (accepts, dtypes) in RULES.items():
            if case.dtype in dtypes and not all(accepts(each, truth[name]) for name, each in filled(found).items()):
                judges.add(rule)
        return frozenset(judges)

    sightings = {name: Sighting(name, 0, rejections(each, _gradients(each, b))) for name, each in CORRECT.items()}
    right, false_alarms = filled(_gradients(Trainer, b)), sightings["trainer"].rejected_by
    for name in names:
        found = _gradients(FAULTS[name].layer, b)
        if not all(torch.equal(each, right[key]) for key, each in filled(found).items()):
            # To reject the faulty gradients counts only for a rule that accepts the right ones.
            sightings[name] = Sighting(name, 1, rejections(FAULTS[name].layer, found) - false_alarms)
    return list(sightings.values())


def on_correct_kernels(seed: int, device: str) -> list[Judgement]:
    """Verdicts under the default contract, and on one of the kernels that declare another under that."""
    family = FAMILIES[seed % len(FAMILIES)]
    case = backward_case(seed, family)
    b = backward_problem(case, generate(case, device))
    declaring = ("recomputing-trainer", "atomics-trainer")[seed // len(FAMILIES) % 2]
    default, declared = expect_gradients(b), expect_gradients(b, CORRECT[declaring].precision)
    usual = [name for name, each in CORRECT.items() if not each.precision.in_backward.looser_than(Precision())]
    verdicts = {name: default.judge(_gradients(CORRECT[name], b), diagnose=False) for name in usual}
    verdicts[f"{declaring}, declared"] = declared.judge(_gradients(CORRECT[declaring], b), diagnose=False)
    return [Judgement(family, case, name, each.status, each.budget_used or 0) for name, each in verdicts.items()]
