"""The weight formats, one file each. docs/extending.md says how to add one."""

from __future__ import annotations

from moecheck.core.errors import InputError
from moecheck.core.formats.base import WeightFormat
from moecheck.core.formats.fp8 import FNUZ_FORMATS, FP8_FORMATS, UE8M0_FORMAT, Fnuz, Fp8, scale_shapes
from moecheck.core.formats.integers import Int4, Int8
from moecheck.core.formats.mxfp4 import Mxfp4
from moecheck.core.formats.mxfp8 import Mxfp8
from moecheck.core.formats.nf4 import Nf4
from moecheck.core.formats.nvfp4 import Nvfp4
from moecheck.core.formats.plain import Plain
from moecheck.core.lazy import torch

_ALL = (Plain(), Mxfp4(), *map(Fp8, FP8_FORMATS), Int8(), Int4(), Nvfp4(), Mxfp8(), Nf4())
_VARIANTS = (Fp8(UE8M0_FORMAT), *map(Fnuz, FNUZ_FORMATS))
WEIGHT_FORMATS: dict[str, WeightFormat] = {each.name: each for each in (*_ALL, *_VARIANTS)}


def find_format(name: str) -> WeightFormat:
    if not isinstance(name, str) or name not in WEIGHT_FORMATS:
        raise InputError(f"weight_format must be one of {', '.join(WEIGHT_FORMATS)}; got {name!r:.60}")
    return WEIGHT_FORMATS[name]


def unnamed_format(weight: torch.Tensor, scales: torch.Tensor | None) -> WeightFormat:
    """Plain, FP8 and MXFP4 weights may go without the name of their format. No other is guessed."""
    if weight.dtype == torch.float8_e4m3fn:
        shapes = scale_shapes(*weight.shape[1:])
        fitting = (name for name in shapes if scales is not None and scales.shape[1:] == shapes[name])
        return WEIGHT_FORMATS[next(fitting, FP8_FORMATS[0])]
    if scales is None:
        return WEIGHT_FORMATS["plain"]
    if {weight.dtype, scales.dtype} == {torch.uint8}:
        return WEIGHT_FORMATS["mxfp4"]
    raise InputError(
        f"weights of {weight.dtype} with scales of {scales.dtype} are neither MXFP4, where both are uint8, nor FP8. "
        f"Give their weight_format: one of {', '.join(WEIGHT_FORMATS)}"
    )
