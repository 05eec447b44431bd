"""The three measurements of the oracle, one piece of work at a time. `tallies` adds them up."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck import interpreter, reference
from moecheck.core.case import Case
from moecheck.core.operation import Operation
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.fuzz.faults import CORRECT, FAULTS, Fault
from moecheck.fuzz.faults.in_triton import TritonLayer
from moecheck.fuzz.faults.rules import RULES
from moecheck.fuzz.faults.sampling import FAMILIES, random_case
from moecheck.harness.guards import PoisonedAllocations
from moecheck.harness.run_case import Check, prepare_check, try_case
from moecheck.inputs.generate import generate
from moecheck.oracle import expect
from moecheck.records.result import Result

ORACLE = "moecheck"  # with the default contract
DECLARED = "with contract"  # with the contract that the kernel would declare
Judge = str | tuple[str, str]  # the oracle, or a rule with its baseline
BASELINES = ("float64", "float32", "eager")
# The interpreter is a hundred times slower than the model, so Triton faults meet one random case in this many.
TRITON_EVERY = 8
_YARDSTICKS = ("fused", "unfused", "eager", "atomics")


@dataclass(frozen=True)
class Sighting:
    """One output, and who rejected it."""

    kernel: str  # a fault, or a correct implementation
    size: float  # 0 for a correct one
    rejected_by: frozenset[Judge]


@dataclass(frozen=True)
class Judgement:
    """One verdict on a correct kernel."""

    family: str
    case: Case
    kernel: str
    status: str
    budget_used: float


def start_worker(device: str) -> None:
    torch.set_num_threads(1)
    if device == "cpu":
        interpreter.enable()
    else:
        torch.cuda.set_device(device)


def runs_on(fault: Fault, device: str) -> bool:
    return fault.needs in ("", device)


def on_cases(name: str, cases: tuple[Case, ...], device: str) -> list[Result]:
    """What `moecheck check` would say of that fault, case by case."""
    return [try_case(case, FAULTS[name].target, functools.partial(_check, device=device)) for case in cases]


@functools.lru_cache(maxsize=256)
def _check(case: Case, operation: Operation, device: str) -> Check:
    return prepare_check(case, operation, device)


def on_random_case(seed: int, names: tuple[str, ...], device: str) -> list[Sighting]:
    """Every rule's word on the correct kernels' outputs, and on each fault's if it differs from its twin's."""
    case = random_case(seed)
    p = generate(case, device)
    correct = {name: layer(p)(p).double() for name, layer in CORRECT.items()}
    expectation = functools.cache(lambda precision: expect(p, precision))
    truth = reference.layer(p)
    exact = p.map(lambda t: t.float() if t.dtype == p.x.dtype else t)
    single = replace(exact, fp8_activations=False)
    baselines = dict(zip(BASELINES, (truth, CORRECT["fused"](single)(single).double(), correct["eager"]), strict=True))
    noise = torch.stack([(correct[name] - truth).norm(dim=1) for name in _YARDSTICKS]).amax(0)

    def rejections(output: Tensor, layer: Any) -> frozenset[Judge]:
        found: set[Judge] = {
            (rule, baseline)
            for rule, accepts in RULES.items()
            for baseline, values in baselines.items()
            if not accepts(output.double(), values, correct["eager"])
        }
        for judge, precision in ((ORACLE, Precision()), (DECLARED, Precision(layer.rounds))):
            if expectation(precision).judge(output.to(p.x.dtype), diagnose=False).status == "fail":
                found.add(judge)
        return frozenset(found)

    sightings = [Sighting(name, 0, rejections(output, CORRECT[name])) for name, output in correct.items()]
    twins: dict[type, tuple[Tensor, frozenset[Judge]]] = {}
    for fault in (FAULTS[name] for name in names):
        if fault.layer.supports.refusal(case) or (issubclass(fault.layer, TritonLayer) and seed % TRITON_EVERY):
            continue
        try:
            output = second_call(fault.layer, p)
        except (interpreter.OutOfBounds, RuntimeError, ZeroDivisionError):  # stopped with no output for a rule to judge
            continue
        if fault.layer.twin not in twins:
            right = second_call(fault.layer.twin, p)
            twins[fault.layer.twin] = right, rejections(right, fault.layer)
        right, false_alarms = twins[fault.layer.twin]
        if not torch.equal(output, right):
            # To reject the faulty output counts only for a rule that accepts the right one.
            sightings.append(
                Sighting(fault.name, fault_size(output, right, noise), rejections(output, fault.layer) - false_alarms)
            )
    return sightings


def fault_size(output: Tensor, right: Tensor, noise: Tensor) -> float:
    """The largest ratio, over tokens, of the L2 change that a fault makes to correct kernels' worst L2 error."""
    change = (output.double() - right.double()).norm(dim=1).nan_to_num(math.inf)
    return float(torch.where(change > 0, change / noise, 0).max())


def second_call(layer_type: type[Any], p: Problem) -> Tensor:
    """The output for `p` of a layer that has had other adapters and another token map, so that stale state shows."""
    with PoisonedAllocations():
        if issubclass(layer_type, TritonLayer):  # it keeps no state
            return layer_type(p)(p)
        down = p.down if p.down.lora_b is None else replace(p.down, lora_b=-p.down.lora_b)
        before = replace(p, x=p.x.clone(), token_slot=p.token_slot.roll(1), down=down)
        layer = layer_type(before)
        layer(before)
        layer.set_adapters(p)
        return layer(replace(p, x=p.x.clone()))


def on_correct_kernels(seed: int, device: str) -> list[Judgement]:
    """Verdicts on every correct kernel under the default contract, and on one under the contract that it declares."""
    family = FAMILIES[seed % len(FAMILIES)]
    case = random_case(seed, family)
    return [Judgement(family, case, *each) for each in _verdicts(generate(case, device), seed)]


def _verdicts(p: Problem, seed: int) -> Iterator[tuple[str, str, float]]:
    outputs = {name: layer(p)(p) for name, layer in CORRECT.items()}
    declaring = ("fused", "unfused", "truncating", "weight-first")[seed // len(FAMILIES) % 4]
    default, declared = expect(p), expect(p, Precision(CORRECT[declaring].rounds))
    judged = [(name, default, output) for name, output in outputs.items()]
    for name, expectation, output in (*judged, (f"{declaring}, declared", declared, outputs[declaring])):
        verdict = expectation.judge(output, diagnose=False)
        yield name, verdict.status, verdict.budget_used or 0
