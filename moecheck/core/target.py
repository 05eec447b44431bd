"""The code under test, and what it may say about itself."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from moecheck.core.bare_call import BareCall
from moecheck.core.case import RENAMED_OWN_STAGES, STAGES, Case
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.stages import Stage
from moecheck.core.supports import Supports

_OTHER_NAMES = {
    "router": "route",
    "alignment": "align",
    "matmul": "project",
    "activation": "activate",
    "sum": "combine",
    "batched": "masked",
}


class Layer(Protocol):
    """For diagnosis it may also have `intermediates(p)`, giving any of gate, up, hidden and down as [T, k, width]."""

    def __call__(self, p: Any) -> Tensor:
        """The output for the tokens, routing and slots of `p`, with the weights that the layer holds."""

    def set_adapters(self, p: Any) -> None:
        """Take the adapters of `p` for the calls that follow."""


@runtime_checkable
class Target(Protocol):
    """It may also have `memory(case)`, `stage` and the other fields of `PreparedTarget`."""

    @property
    def supports(self) -> Supports: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def deterministic(self) -> bool:
        """Whether two calls on one problem promise equal bits."""

    def prepare(self, p: Problem) -> Layer:
        """Pack the weights and adapters of `p`, once."""


@dataclass(frozen=True)
class FunctionTarget:
    """A plain function as a target. It keeps no state, so it is its own layer."""

    function: Callable[..., Any]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None
    stage: Stage | str = "layer"
    notes: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    source: str | None = None
    batch_invariant: bool = False
    tactics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    bare_call: Callable[..., BareCall] | None = None

    def __post_init__(self) -> None:
        _name_stage(self)
        _check_promises(self, self.function)

    def prepare(self, p: Problem) -> Layer:
        return self

    def __call__(self, p: Problem) -> Tensor:
        return self.function(p)

    def set_adapters(self, p: Problem) -> None:
        """Nothing is held: each call brings its adapters."""


@dataclass(frozen=True)
class PreparedTarget:
    """A target made of a `prepare` function, such as a layer's class."""

    prepare: Callable[..., Layer]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None  # the most bytes that it allocates for a case
    stage: Stage | str = "layer"  # what it implements
    notes: tuple[str, ...] = ()  # shown with its results: which library it calls, and what cannot run here
    devices: tuple[str, ...] = ("cpu", "cuda")  # on any other it is refused before a case runs
    source: str | None = None  # a file of the library that it wraps, whose commit a run then records
    batch_invariant: bool = False  # a token's bits are the same in any batch
    # Other ways to run it, by name: keyword arguments of `prepare`, or of a plain function. Each is judged too.
    tactics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    bare_call: Callable[..., BareCall] | None = None  # from a problem, and a tactic's arguments; for bug reports

    def __post_init__(self) -> None:
        _name_stage(self)
        _check_promises(self, self.prepare)


def with_tactic(target: Any, name: str) -> Target:
    """The target that always runs in that way."""
    arguments = target.tactics[name]
    if isinstance(target, FunctionTarget):
        return replace(target, function=functools.partial(target.function, **arguments), tactics={})
    declared = {each.name: getattr(target, each.name) for each in fields(PreparedTarget) if hasattr(target, each.name)}
    return replace(PreparedTarget(**declared), prepare=functools.partial(target.prepare, **arguments), tactics={})


def _check_promises(target: FunctionTarget | PreparedTarget, entry: Callable[..., Any]) -> None:
    if target.batch_invariant and (isinstance(target.stage, Stage) or target.supports.stage == "align"):
        raise InputError(f"batch_invariant needs a result for each token; the {target.supports.stage} stage has none")
    if not isinstance(target.tactics, Mapping) or not all(
        isinstance(name, str) and name and isinstance(arguments, Mapping) for name, arguments in target.tactics.items()
    ):
        example = '{"small": {"block_m": 16}}'
        raise InputError(f"tactics must map names to keyword arguments, as in {example}; got {target.tactics!r:.60}")
    if not target.tactics:
        return
    try:
        signature = inspect.signature(entry)
    except ValueError:  # an extension's function has none
        return
    calls: dict[str, dict[str, Any]] = {"with a problem alone, as its own choice of tactic": {}}
    for words, arguments in (calls | {f"with the tactic {n!r}": dict(a) for n, a in target.tactics.items()}).items():
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            raise InputError(f"the target cannot be called {words}: {error}") from None


def _name_stage(target: FunctionTarget | PreparedTarget) -> None:
    """Put the stage's name among what it supports, where those who draw cases look."""
    if isinstance(target.stage, Stage):
        name = RENAMED_OWN_STAGES.get(target.stage.name, target.stage.name)
        if name in ("layer", *STAGES):
            raise InputError(f"{name!r} is a built-in stage; give yours another name")
    elif (name := _OTHER_NAMES.get(str(target.stage), target.stage)) not in ("layer", *STAGES):
        raise InputError(f"a target's stage must be a Stage, or one of {', '.join(STAGES)}; got {name!r:.60}")
    object.__setattr__(target, "supports", replace(target.supports, stage=name))
