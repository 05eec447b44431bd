"""One call in a safetensors file: a problem's tensors, its formula, and perhaps what a kernel returned for it."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, contiguous_format

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.parsing import parse_json
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem, Projection, SharedExpert

CALL_VERSION = 1
_KEY = "moecheck.call"  # of the file's metadata
_FLAGS = ("fp8_activations", "weight_on_input", "shared_a", "shared_factors")
_PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True, eq=False)
class SavedCall:
    problem: Problem
    output: Tensor | None = None
    precision: Precision = Precision()  # of the kernel that gave the output
    origin: str = ""  # which kernel that was, in words

    def save(self, path: Path | str) -> None:
        """Strides are not kept, and an existing file is never overwritten."""
        p, path = self.problem, Path(path)
        if p.tp_group is not None:
            raise InputError("a rank with fully sharded adapters cannot be saved: it needs the other ranks")
        if path.exists():
            raise InputError(f"{path} exists, and is not overwritten")
        tensors = p.named_tensors() | ({} if self.output is None else {"output": self.output})
        shared = {f"shared.{name}": q for name, q in p.shared.projections.items()} if p.shared else {}
        description = {
            "version": CALL_VERSION,
            "activation": {"name": p.activation.name, **p.activation.parameters},
            "flags": {name: getattr(p, name) for name in _FLAGS},
            "projections": {name: _described(q) for name, q in (p.projections | shared).items()},
            "precision": self.precision.to_dict(),
            "origin": self.origin,
        }
        copies = {
            name: each.detach().to("cpu", copy=True, memory_format=contiguous_format) for name, each in tensors.items()
        }
        try:
            save_file(copies, path, {_KEY: json.dumps(description)})
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from error

    @classmethod
    def load(cls, path: Path | str) -> "SavedCall":
        """On the CPU."""
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_KEY)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys() if text}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is missing, cut short or no safetensors file: {error}") from error
        if text is None:
            raise InputError(f"{path} holds no saved call: it was not written by Problem.save, watch or audit")
        description = parse_json(text, f"the description in {path}")
        try:
            if description["version"] != CALL_VERSION:
                raise InputError(f"it has version {description['version']!r:.20}; this moecheck reads {CALL_VERSION}")
            output = tensors.pop("output", None)
            precision = Precision.from_dict(description["precision"])
            return cls(_problem(description, tensors), output, precision, str(description["origin"]))
        except (InputError, KeyError, TypeError, AttributeError) as error:
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"cannot use the call in {path}: {cause}") from None


def _described(q: Projection) -> dict[str, Any]:
    rule = q.input_quantization
    settings = rule and {each.name: getattr(rule, each.name) for each in fields(InputQuantization)}
    return {"weight_format": q.weight_format, "input_quantization": settings}


def _problem(description: dict[str, Any], tensors: dict[str, Tensor]) -> Problem:
    def projection(name: str) -> Any:
        if (described := description["projections"].get(name)) is None:
            return None
        own: dict[str, Any] = {
            key.removeprefix(f"{name}."): tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")
        }
        rule = described["input_quantization"]
        return Projection(
            **own, weight_format=described["weight_format"], input_quantization=rule and InputQuantization(**rule)
        )

    routed = {name: projection(name) for name in _PROJECTIONS}
    shared = {name: projection(f"shared.{name}") for name in _PROJECTIONS}
    given: dict[str, Any] = tensors | {name: bool(description["flags"][name]) for name in _FLAGS}
    p = Problem(
        **routed,
        **given,
        activation=Activation(**description["activation"]),
        shared=SharedExpert(**shared) if shared["down"] else None,
    )
    p.check_indices()
    return p
