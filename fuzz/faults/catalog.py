"""The list of planted faults."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from moecheck.core.precision import Precision
from moecheck.core.target import PreparedTarget, Target

_Layer = TypeVar("_Layer", bound=type)


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    report: str  # the public report that it is modelled on
    description: str
    causes: tuple[str, ...]  # the diagnoses that would be true of its outputs
    layer: Any  # the class of a layer with the fault; its `twin` is the same layer without
    # "cpu" if on a GPU it would corrupt the process; "cuda" if only a GPU can show it; "large" if only a huge case;
    # "files" if only a case with adapters from files
    needs: str = ""
    held_out: bool = False

    @property
    def target(self) -> Target:
        return as_target(self.layer)


def as_target(layer: Any) -> Target:
    """Unless it needs an unusual precision contract, it is judged with the widest default budget."""
    precision = getattr(layer, "precision", Precision())
    return PreparedTarget(layer, layer.supports, precision, deterministic=True, memory=getattr(layer, "memory", None))


FAULTS: dict[str, Fault] = {}


def planted(
    kind: str, report: str, *causes: str, needs: str = "", among: dict[str, Fault] = FAULTS
) -> Callable[[_Layer], _Layer]:
    """List a layer's class as a fault. A bare number is a vLLM issue or pull request."""

    def register(layer: _Layer) -> _Layer:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", layer.__name__).lower()
        source = f"vLLM {report}" if report.isdecimal() else report or "no report"
        held_out = layer.__module__.endswith(("held_out", "unseen"))
        among[name] = Fault(name, kind, source, inspect.getdoc(layer) or "", causes, layer, needs, held_out)
        return layer

    return register
