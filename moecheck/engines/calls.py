"""What is taken from an engine for one call of a layer's experts, and what is found out about it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.precision import Precision
from moecheck.core.problem import Projection


@dataclass(frozen=True, eq=False)
class Held:
    """The engine's own gate, up and down, for some experts and one adapter."""

    base: dict[str, Projection] | None  # None if it is repacked. An adapter may be merged in
    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # A [E, R, in] and B [E, out, R]


@dataclass(frozen=True, eq=False)
class EngineCall:
    layer: int
    back_end: str
    precision: Precision
    x: Tensor  # [T, H]
    topk_ids: Tensor  # [T, k]
    topk_weights: Tensor
    adapters: Tensor  # [T]: which of the user's adapters each token is meant to get, or −1
    output: Tensor  # [T, H]
    # From those experts and a token. Only to tell the loader from the kernel, and valid only during the call.
    held: Callable[[Sequence[int], int], Held] | None = None
    weight_on_input: bool = False
    input_rules: tuple[InputQuantization, InputQuantization] | None = None  # for x and for down's input
    slots: tuple[Hashable, ...] = ()  # what the engine has in each. After a change, the layer is judged again


# Given a layer and a function that makes its call, or raises `InputError`. It must call that at once or never.
Listener = Callable[[int, Callable[[], EngineCall]], None]


def refuse(reason: str) -> NoReturn:
    """For a listener, in place of a call that cannot be judged."""
    raise InputError(reason)


def adapter_numbers(requested: Sequence[str | None], adapters: Sequence[str]) -> list[int]:
    """Which of the user's adapters each requested folder is, or −1 for None."""
    given = {_place(path): number for number, path in enumerate(adapters)}
    numbers: dict[str | None, int] = {None: -1}
    for path in set(filter(None, requested)):
        if _place(path) not in given:
            raise InputError(f"a request has the adapter {path}, whose folder was not given")
        numbers[path] = given[_place(path)]
    return [numbers[path] for path in requested]


def _place(path: str) -> str:
    return str(Path(path).expanduser().resolve()) if Path(path).expanduser().exists() else path


@dataclass(frozen=True)
class CallResult:
    layer: int
    status: Literal["pass", "fail", "inconclusive", "skip"]
    reason: str = ""
    back_end: str = ""
    side: Literal["loader", "kernel", "both", ""] = ""  # at fault; empty if that cannot be told
    adapters: tuple[str, ...] = ()  # the folders of those that the judged tokens have
    tokens: int = 0  # of the call
    judged_tokens: int = 0
    budget_used: float | None = None
    file: Path | None = None  # the failing call, cut down

    def __bool__(self) -> bool:
        return self.status == "pass"
