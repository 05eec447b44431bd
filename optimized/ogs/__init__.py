"""A second back end: the base matmuls are those of Triton's own triton_kernels, and the adapters are ours."""

from moecheck.optimized.ogs.layer import FusedLayer, UnfusedLayer

__all__ = ["FusedLayer", "UnfusedLayer"]
