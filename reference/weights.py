"""What the stored weights of each format stand for."""

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.formats.fp8 import spread_scales
from moecheck.core.formats.nf4 import NF4_VALUES
from moecheck.core.problem import Projection
from moecheck.reference.mxfp4 import dequantize, elements, powers


def weight(projection: Projection, e: int | Tensor) -> Tensor:
    """Local expert `e`'s weight, [out, in] in float64. For a tensor of experts, one each."""
    stored, (_, out, n), kind = projection.weight[e], projection.shape, projection.format
    if projection.scales is None:
        return stored.double()
    scales = projection.scales[e]

    def by_input(of_groups: Tensor) -> Tensor:
        return of_groups.double().repeat_interleave(n // of_groups.shape[-1], -1)

    if kind == "mxfp4":
        return dequantize(stored, scales)
    if kind in ("fp8", "fnuz"):
        return stored.double() * spread_scales(spread_scales(scales, -2, out), -1, n).double()
    if kind == "mxfp8":
        return stored.double() * by_input(powers(scales))
    if kind == "nvfp4" and projection.global_scales is not None:
        return elements(stored) * by_input(scales) * projection.global_scales[e].double()[..., None, None]
    if kind == "nf4":
        codes = torch.stack([stored // 16, stored % 16], -1).flatten(-2)
        return torch.tensor(NF4_VALUES, dtype=torch.float64, device=codes.device)[codes.int()] * by_input(scales)
    if kind in ("int4", "int8"):
        codes, middle = (torch.stack([stored % 16, stored // 16], -1).flatten(-2), 8) if kind == "int4" else (stored, 0)
        zeros = middle if projection.zeros is None else by_input(projection.zeros[e])
        return (codes.double() - zeros) * by_input(scales)
    raise InputError(f"the reference cannot decode {kind}")
