"""CUDA's libdevice in numpy. A function of floats is computed in float64 and rounded once, a fast one too."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.location import cannot_interpret

Function = Callable[..., np.ndarray]


def _from_torch(function: Callable[..., torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: np.ndarray) -> np.ndarray:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1)
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(_from_torch(torch.lgamma)(x)))


def _logb(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _norm(*parts: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(np.stack(parts))


_NUMPY_HAS = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "cbrt", "hypot", "floor", "ceil", "trunc", "rint", "fabs", "fmod", "copysign", "ldexp"),
)
_TORCH_HAS = {
    **{name: getattr(torch.special, name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcinv": lambda x: -torch.special.ndtri(x / 2) / 2**0.5,
    "lgamma": torch.lgamma,
    "normcdf": lambda x: torch.special.erfc(-x / 2**0.5) / 2,
    "normcdfinv": torch.special.ndtri,
}
# By the name of the float64 function, with no prefix, and no suffix for the rounding.
_OF_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY_HAS},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _from_torch(function) for name, function in _TORCH_HAS.items()},
    **dict.fromkeys(("isnan", "isnand"), np.isnan),
    **dict.fromkeys(("isinf", "isinfd"), np.isinf),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbit", "signbitd"), np.signbit),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("logb", "ilogb"), _logb),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *parts: 1 / _norm(*parts)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.where(x % 1 == 0, 0 * x, np.sin(np.pi * np.fmod(x, 2))),
    "cospi": lambda x: np.where(x % 1 == 0.5, 0, np.cos(np.pi * np.fmod(x, 2))),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "remainder": lambda x, y: np.where(np.isinf(y) & np.isfinite(x), x, x - np.rint(x / y) * y),
    "tgamma": _gamma,
}


def _bits(x: np.ndarray) -> np.ndarray:
    """[..., bits], the lowest first."""
    return (x[..., None] >> np.arange(8 * x.itemsize, dtype=x.dtype)) & 1


def _zeros_before_a_one(bits: np.ndarray) -> np.ndarray:
    return (bits.cumsum(-1) == 0).sum(-1)


def _byte_perm(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    source = (high.astype(np.int64) << 32) | (low.astype(np.int64) & 0xFFFFFFFF)
    picked = [(source >> 8 * ((selector >> 4 * i) & 7)) & 0xFF for i in range(4)]
    return picked[0] | picked[1] << 8 | picked[2] << 16 | picked[3] << 24


def _high_half(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x.astype(object) * y.astype(object)) >> 8 * x.itemsize


# These depend on the width of their operands, which they get unchanged.
_OF_BITS: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("popc", "popcll"), lambda x: _bits(x).sum(-1)),
    **dict.fromkeys(("clz", "clzll"), lambda x: _zeros_before_a_one(_bits(x)[..., ::-1])),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.where(x == 0, 0, _zeros_before_a_one(_bits(x)) + 1)),
    **dict.fromkeys(("brev", "brevll"), lambda x: (_bits(x) << np.arange(8 * x.itemsize)[::-1]).sum(-1)),
    **dict.fromkeys(("mulhi", "umulhi", "mul64hi", "umul64hi"), _high_half),
    **dict.fromkeys(("hadd", "uhadd"), lambda x, y: (x.astype(np.int64) + y) >> 1),
    **dict.fromkeys(("rhadd", "urhadd"), lambda x, y: (x.astype(np.int64) + y + 1) >> 1),
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    "byte_perm": _byte_perm,
}
_TO_WHOLE: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def install() -> None:
    InterpreterBuilder.create_extern_elementwise = _call


def _call(_: Any, library: str, path: str, symbol: str, operands: list[Any], to: Any, is_pure: bool) -> TensorHandle:
    stored = stock._get_np_dtype(to.scalar)
    result = _evaluate(symbol.removeprefix("__nv_"), [operand.data for operand in operands], stored)
    if result is None or not symbol.startswith("__nv_"):
        raise cannot_interpret(f"the external function {symbol}")
    return TensorHandle(_saturated(result, stored), to.scalar)


def _evaluate(name: str, operands: list[np.ndarray], stored: np.dtype) -> np.ndarray | None:
    if name in _OF_BITS:
        return _OF_BITS[name](*operands)
    if "_as_" in name:
        return operands[0].view(stored)
    if conversion := re.fullmatch(r"[a-z]+2(int|uint|ll|ull|float|double)_(r[nzdu])", name):
        to, rounding = conversion.groups()
        if stored.kind == "f":
            return operands[0] if rounding == "rn" else None
        # Triton declares some of the unsigned results as signed.
        whole = np.dtype(f"{'u' if to.startswith('u') else 'i'}{stored.itemsize}")
        return _saturated(_TO_WHOLE[rounding](operands[0]), whole)
    name = re.sub(r"^[fd](add|sub|mul|div|rcp|sqrt|rsqrt)_rn$", r"\1", name).removeprefix("fast_").removesuffix("_rn")
    function = _OF_FLOATS.get(name) or _OF_FLOATS.get(name.removesuffix("f"))
    if function is None:
        return None
    return function(*(each.astype(np.float64) if each.dtype.kind == "f" else each for each in operands))


def _saturated(values: np.ndarray, stored: np.dtype) -> np.ndarray:
    """A GPU converts a float to the nearest integer that the type holds, and NaN to zero."""
    if values.dtype.kind != "f" or stored.kind == "f":
        return values.astype(stored)
    limits = np.iinfo(stored)
    within = np.maximum(np.nan_to_num(values.astype(np.float64)), limits.min).astype(stored)
    return np.where(values >= limits.max, stored.type(limits.max), within)
