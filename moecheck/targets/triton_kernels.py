"""Triton's triton_kernels: its fused layer, and the unfused one with our adapter kernels."""

import functools
from dataclasses import replace

import torch

from moecheck.core.case import INDEX_LAYOUTS
from moecheck.core.precision import Precision
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.harness.memory_estimate import usual_need
from moecheck.optimized import MAX_EXPERTS, ogs, supports
from moecheck.optimized.ogs import library

_NOT_SWIZZLED = "without a GPU, MXFP4 is not swizzled, so Hopper's way of decoding it does not run"
_NOTES = library.load() if torch.cuda.is_available() else (*library.load(), _NOT_SWIZZLED)
_SOURCE = str(library.locate()[0] / "__init__.py")
_MEMORY = functools.partial(usual_need, copies=5)  # padding, joining and swizzling each make one or two
_SUPPORTS = Supports(
    dtypes=("bfloat16", "float16"),
    indices=INDEX_LAYOUTS,
    negative_ids=True,
    strided_x=True,
    excludes={"MXFP4 is decoded to bfloat16 only": {"weight_format": "mxfp4", "dtype": "float16"}},
)

FUSED = PreparedTarget(
    ogs.FusedLayer,
    replace(_SUPPORTS, max_slots=0),
    Precision(rounds={"hidden", "weighted"}),
    memory=_MEMORY,
    notes=_NOTES,
    source=_SOURCE,
)
UNFUSED = PreparedTarget(
    ogs.UnfusedLayer,
    replace(_SUPPORTS, activations=supports(None).activations, max_experts=MAX_EXPERTS, sharded_adapters=True),
    Precision(rounds={"product", "bias", "shrink", "gate_up", "hidden", "down"}),
    memory=_MEMORY,
    notes=_NOTES,
    source=_SOURCE,
)
