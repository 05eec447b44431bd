"""The steps of an activation, found by tracing its torch function. A kernel may round after each."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError

_Value = TypeVar("_Value")

_EXACT = {"abs", "clamp", "clamp_max", "clamp_min", "clip", "clone", "hardtanh", "max", "maximum", "min", "minimum"}
_EXACT |= {"full_like", "masked_fill", "neg", "ones_like", "relu", "relu6", "sign", "where", "zeros_like"}
_SCALINGS = {"mul", "div", "truediv"}
_ARITHMETIC = _SCALINGS | {"add", "sub", "rsub", "rdiv"}


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    inner = (
        ((x + 0.044715 * x * x * x) * (2 / math.pi) ** 0.5).tanh() if approximate == "tanh" else (x * 0.5**0.5).erf()
    )
    return x * ((1 + inner) / 2)


# Functions of torch that kernels compute in several steps.
_IN_STEPS: dict[str, Callable[..., Tensor]] = {"silu": lambda x, inplace=False: x * x.sigmoid(), "gelu": _gelu}


class _Operand(int):
    """The number of a value: 0 is gate, 1 is up, and each step gives the next."""


@dataclass(frozen=True, eq=False)
class Step:
    number: int  # of its result
    name: str
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    rounds: bool  # not if it is exact; nor the last step, whose result is rounded as `hidden`
    is_approximate: bool  # whether hardware only approximates it, as it does exp
    saturates: bool  # whether it approaches ±1 or 2, which every format holds

    @functools.cached_property
    def operands(self) -> set[int]:
        return {each for each in (*self.arguments, *self.keywords.values()) if isinstance(each, _Operand)}

    def __call__(self, values: Mapping[int, Tensor], constants_in: torch.dtype | None = None) -> Tensor:
        def resolved(each: Any) -> Any:
            if isinstance(each, _Operand):
                return values[each]
            is_factor = constants_in is not None and self.name in _ARITHMETIC and isinstance(each, float)
            return torch.tensor(each, dtype=constants_in).item() if is_factor else each

        return self.function(*map(resolved, self.arguments), **{k: resolved(v) for k, v in self.keywords.items()})


def run_steps(f: Activation, gate: _Value, up: _Value, take: Callable[[Step, dict[int, _Value]], _Value]) -> _Value:
    """`take` does one step, given the values that are still needed."""
    steps, values = _traced(f), {0: gate, 1: up}
    for done, step in enumerate(steps, 1):
        result = take(step, values)
        values = {n: values[n] for later in steps[done:] for n in later.operands if n in values} | {step.number: result}
    return result


@functools.lru_cache(maxsize=64)
def _traced(f: Activation) -> tuple[Step, ...]:
    with torch.inference_mode(False), torch.no_grad():
        gate, up = (torch.linspace(low, 3, 6, dtype=torch.float64, device="cpu").view(2, 3) for low in (-2, -1))
        try:
            alone = f.gating(gate[1:, 1:2].clone(), up[1:, 1:2].clone())
            with _Tracer([gate, up]) as tracer:
                result = f.gating(gate, up)
                result.clone()
        except Exception as error:
            raise InputError(f"{f.name} cannot be traced: {type(error).__name__}: {error}") from error
    if any(value._version or value.shape != gate.shape for value in tracer.values) or len(tracer.values) == 2:
        raise InputError(f"{f.name} must give a tensor of its arguments' shape at each step, and change none in place")
    if {value.dtype for value in tracer.values} - {torch.float64, torch.bool}:
        raise InputError(f"{f.name} must keep the dtype of its arguments: the truth is float64")
    if not torch.allclose(alone, result[1:, 1:2], equal_nan=True):
        raise InputError(f"{f.name} must be elementwise")
    return tuple(replace(s, rounds=False) if s.number in tracer.steps[-1].operands else s for s in tracer.steps)


class _Tracer(TorchFunctionMode):
    def __init__(self, values: list[Tensor]) -> None:
        super().__init__()
        self.values, self.steps = values, list[Step]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        if name in _IN_STEPS:
            with self:
                return _IN_STEPS[name](*args, **kwargs)
        result = func(*args, **kwargs)
        arguments, keywords = tuple(map(self._named, args)), {key: self._named(each) for key, each in kwargs.items()}
        operands = [each for each in (*arguments, *keywords.values()) if isinstance(each, _Operand)]
        if operands and name in ("bool", "item"):
            raise ValueError("its steps depend on the values; use torch.where")
        if not operands or not isinstance(result, Tensor) or isinstance(self._named(result), _Operand):
            return result
        constant = next((each for each in arguments if type(each) in (int, float)), math.nan)
        is_exact = name in _EXACT or result.dtype == torch.bool
        is_exact |= name in _SCALINGS and abs(math.frexp(constant)[0]) == 0.5
        is_shifted = name == "add" and constant == 1 and operands[0] > 1 and self.steps[operands[0] - 2].saturates
        step = Step(
            number=len(self.values),
            name=name,
            function=func,
            arguments=arguments,
            keywords=keywords,
            rounds=not is_exact,
            is_approximate=not is_exact and name not in (*_ARITHMETIC, "square"),
            saturates=name in ("sigmoid", "tanh", "erf") or is_shifted,
        )
        self.steps.append(step)
        self.values.append(result)
        return result

    def _named(self, thing: Any) -> Any:
        """An operand for a value of the trace. Any other tensor is a constant, as a parameter is."""
        for number, value in enumerate(self.values):
            if thing is value:
                return _Operand(number)
        return thing.detach().reshape(()).double() if isinstance(thing, Tensor) and thing.numel() == 1 else thing
