"""What the stored weights of each format stand for."""

from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.formats.fp8 import spread_scales
from moecheck.core.problem import Projection
from moecheck.reference.mxfp4 import dequantize


def weight(projection: Projection, e: int | Tensor) -> Tensor:
    """Local expert `e`'s weight, [out, in] in float64. For a tensor of experts, one each."""
    codes, (_, out, n) = projection.weight[e], projection.shape
    if projection.scales is None:
        return codes.double()
    scales = projection.scales[e]
    if projection.format == "mxfp4":
        return dequantize(codes, scales)
    if projection.format == "fp8":
        return codes.double() * spread_scales(spread_scales(scales, -2, out), -1, n).double()
    if projection.format == "int8":
        return codes.double() * scales.double().repeat_interleave(n // scales.shape[-1], -1)
    raise InputError(f"the reference cannot decode {projection.format}")
