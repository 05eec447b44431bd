"""Which planted faults `torch.testing.assert_close` would let through."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.problem import Problem
from moecheck.fuzz.faults import FAULTS, Fault
from moecheck.fuzz.faults.measuring import second_call
from moecheck.fuzz.faults.model import Model
from moecheck.oracle import expect


class Trial:
    """The faults of the model of a kernel, on one problem. Its outputs are taken as if their rms were `size`."""

    def __init__(self, p: Problem, size: float | None = None) -> None:
        self._p, self._expected = p, reference.layer(p).to(p.x.dtype).double()
        self._gain = size / own if size and (own := float(self._expected.square().mean().sqrt())) else 1.0
        self._output = functools.cache(self._call)
        self._expectation = functools.cache(lambda: expect(p))

    def shows(self, fault: Fault) -> bool:
        wrong, right = self._output(fault.layer), self._output(fault.layer.twin)
        return wrong is not None and right is not None and not torch.equal(wrong, right) and self._is_sound(right)

    def is_close(self, fault: Fault, atol: float, rtol: float) -> bool:
        output: Any = self._output(fault.layer)
        return torch.allclose(output.double(), self._expected, rtol, atol / self._gain)

    def is_rejected(self, fault: Fault) -> bool:
        return self._expectation().judge(self._output(fault.layer), diagnose=False).status == "fail"

    def _is_sound(self, output: Tensor) -> bool:
        """Not where the problem has a variant that this model leaves out."""
        return bool((output.double() - self._expected).norm() <= self._expected.norm() / 4)

    def _call(self, layer: Any) -> Tensor | None:
        try:
            if any(fault.layer is layer and "stale state" in fault.causes for fault in FAULTS.values()):
                return second_call(layer, self._p)
            return layer(self._p)(replace(self._p, x=self._p.x.clone()))
        except (RuntimeError, ZeroDivisionError, IndexError, KeyError, AttributeError, AssertionError):
            return None  # the fault crashes here, or its model lacks a variant: there is nothing to compare


def _is_wrong_in_one_output(fault: Fault) -> bool:
    return issubclass(fault.layer, Model) and not fault.needs and "not repeatable" not in fault.causes


def missed(trials: Sequence[Trial], atol: float, rtol: float) -> dict[str, Any]:
    """A fault is tried if it changes some output, and missed if every such output is close."""
    tried, found = 0, []
    for fault in filter(_is_wrong_in_one_output, FAULTS.values()):
        shown = []
        for trial in (each for each in trials if each.shows(fault)):
            shown.append(trial)
            if not trial.is_close(fault, atol, rtol):
                break
        else:
            if shown:
                caught = any(trial.is_rejected(fault) for trial in shown)
                found.append({"name": fault.name, "description": fault.description, "moecheck_catches": caught})
        tried += bool(shown)
    return {"tried": tried, "missed": found}
