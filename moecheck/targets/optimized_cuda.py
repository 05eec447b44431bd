"""Our layer at its fastest: the CUDA kernels, for INT4 too, and with no promise of the same bits in every batch."""

import functools
from dataclasses import replace

from moecheck import optimized
from moecheck.core.precision import Precision
from moecheck.core.target import PreparedTarget
from moecheck.optimized.hopper.fragments import HALF
from moecheck.optimized.hopper.requirements import CURVES, USUAL_FORMATS, row_multiple
from moecheck.optimized.memory import estimate

_FP8_WEIGHTS, _FP8_INPUTS = ("fp8-block", "fp8-block-ue8m0"), ("fp8-group", "fp8-group-ue8m0")
_OTHER_WEIGHTS = ("plain", "mxfp4", "nvfp4", "int4")
_ANYWHERE = optimized.supports(None)
_SUPPORTS = replace(
    _ANYWHERE,
    dtypes=("bfloat16", "float16"),
    weight_formats=(*_OTHER_WEIGHTS, *_FP8_WEIGHTS),
    group_sizes=tuple(size for size in _ANYWHERE.group_sizes if size < 0 or size % HALF == 0),
    input_quantizations=("none", *_FP8_INPUTS),
    fp8_activations=False,
    activations=tuple(name for name in _ANYWHERE.activations if name.removesuffix("_no_mul") in CURVES),
    activation_parameters=False,
    hidden_multiple=row_multiple("plain"),
    intermediate_multiple=row_multiple("plain"),
    sharded_adapters=False,
    cuda_graphs=True,
    excludes={
        "FP8 weights need FP8 inputs": {"weight_format": _FP8_WEIGHTS, "input_quantization": "none"},
        "FP8 inputs need FP8 weights": {"weight_format": _OTHER_WEIGHTS, "input_quantization": _FP8_INPUTS},
        "FP8 needs an H and an I that are multiples of 16": {
            "weight_format": _FP8_WEIGHTS,
            "either_width": {"not_multiple_of": row_multiple("fp8")},
        },
        "FP8 inputs take no routing weight": {"input_quantization": _FP8_INPUTS, "weight_on_input": True},
    },
)

# An INT4 code times its scale has more bits than the tensor cores take.
TARGET = PreparedTarget(
    functools.partial(optimized.MoELayer, kernels="cuda", batch_invariant=False),
    _SUPPORTS,
    Precision({*optimized.PRECISION.rounds, "weight"}),
    deterministic=True,
    memory=functools.partial(estimate, cuda_formats=(*USUAL_FORMATS, "int4")),
    devices=("cuda",),
    tactics={"batch-invariant": {"batch_invariant": True}},
)
