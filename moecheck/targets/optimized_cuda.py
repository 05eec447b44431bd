"""Our layer with its CUDA kernels demanded, which is how they take NVFP4 and INT4."""

import functools
from dataclasses import replace

from moecheck import optimized
from moecheck.core.precision import Precision
from moecheck.core.target import PreparedTarget
from moecheck.harness.memory_estimate import usual_need
from moecheck.optimized.hopper.experts import CURVES, ROW_MULTIPLE
from moecheck.optimized.hopper.fragments import HALF

_ANYWHERE = optimized.supports(None)
_SUPPORTS = replace(
    _ANYWHERE,
    dtypes=("bfloat16", "float16"),
    weight_formats=("plain", "mxfp4", "nvfp4", "int4"),
    group_sizes=tuple(size for size in _ANYWHERE.group_sizes if size < 0 or size % HALF == 0),
    input_quantizations=("none",),
    fp8_activations=False,
    activations=tuple(name for name in _ANYWHERE.activations if name.removesuffix("_no_mul") in CURVES),
    activation_parameters=False,
    hidden_multiple=ROW_MULTIPLE,
    intermediate_multiple=ROW_MULTIPLE,
    sharded_adapters=False,
    cuda_graphs=True,
    excludes={},
)

# An INT4 code times its scale has more bits than the tensor cores take.
TARGET = PreparedTarget(
    functools.partial(optimized.MoELayer, kernels="cuda"),
    _SUPPORTS,
    Precision({*optimized.PRECISION.rounds, "weight"}),
    deterministic=True,
    memory=functools.partial(usual_need, copies=3),
    devices=("cuda",),
)
