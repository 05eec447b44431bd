"""The kinds of checkpoint that vLLM's back ends are tried with, in the terms of compressed-tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moecheck.core.formats.base import WHOLE_ROW


@dataclass(frozen=True)
class Scheme:
    weight_format: str
    container: str = ""  # `format` in the checkpoint's config; none without quantization
    weights: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] | None = None
    group_sizes: tuple[int, ...] = (32, 128)
    zero_points: bool = False  # whether cases may have them

    def config(self, group_size: int, has_zeros: bool) -> dict[str, Any]:
        """`group_size` counts for integers in groups."""
        weights = {"symmetric": not has_zeros, **self.weights}
        if self.container == "pack-quantized":
            weights["group_size"] = group_size
        group = {"targets": ["Linear"], "weights": weights, "input_activations": self.inputs and dict(self.inputs)}
        return {"quant_method": "compressed-tensors", "format": self.container, "config_groups": {"experts": group}}


def _numbers(kind: str, bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "strategy": strategy, **more}


_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
SCHEMES = {
    "plain": Scheme("plain"),
    "fp8-channel": Scheme(
        "fp8-channel", "float-quantized", _numbers("float", 8, "channel"), _numbers("float", 8, "token", dynamic=True)
    ),
    "fp8-block": Scheme(
        "fp8-block",
        "float-quantized",
        _numbers("float", 8, "block", block_structure=[128, 128]),
        _numbers("float", 8, "group", group_size=128, dynamic=True),
    ),
    "int8-channel": Scheme(
        "int8", "int-quantized", _numbers("int", 8, "channel"), _numbers("int", 8, "token", dynamic=True), (WHOLE_ROW,)
    ),
    "int8": Scheme("int8", "pack-quantized", _numbers("int", 8, "group")),
    "int4": Scheme("int4", "pack-quantized", _numbers("int", 4, "group"), zero_points=True),
    "nvfp4": Scheme("nvfp4", "nvfp4-pack-quantized", _numbers("float", 4, "tensor_group", group_size=16)),
    "mxfp4": Scheme("mxfp4", "mxfp4-pack-quantized", _numbers("float", 4, "group", **_MX)),
    "mxfp8": Scheme(
        "mxfp8",
        "mxfp8-quantized",
        _numbers("float", 8, "group", **_MX),
        _numbers("float", 8, "group", dynamic=True, **_MX),
    ),
}
