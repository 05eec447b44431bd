"""Everything that runs on a GPU is compiled for sm_90, which needs no GPU."""

import itertools
from dataclasses import replace

import pytest
import torch

from moecheck import PRESETS, AlignProblem, Case, build, optimized
from moecheck.optimized import nvrtc, stages
from moecheck.optimized.align_cuda import compile_align
from moecheck.optimized.tiling import Tile, gpu_tiling
from tests.hopper import compiling_for_hopper

H100_SHARED_BYTES = 227 * 1024
OTHER_TILES = [
    *(("bfloat16", "mxfp4", "swiglu_oai", load) for load in (1, 24, 48)),
    *(("bfloat16", "plain", "silu", load) for load in (24, 48, 1024)),
    ("float16", "mxfp4", "gelu", 1),
    ("bfloat16", "fp8-block", "silu", 1024),
    ("float16", "fp8-channel", "silu", 1),
    ("float32", "mxfp4", "silu", 1),
]


@pytest.mark.parametrize("shared", [True, False])
def test_the_cuda_alignment_compiles(shared):
    for ids, slots in itertools.product((torch.int32, torch.int64), repeat=2):
        assert compile_align("sm_90", ids, slots, slots, shared).startswith(b"\x7fELF")


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match="no_such_name"):
        nvrtc.compile_cubin("__global__ void f() { no_such_name(); }", "f.cu", "sm_90", {})


@pytest.mark.parametrize(
    ("dtype", "weight_format", "activation", "load"),
    [
        ("bfloat16", "mxfp4", "swiglu_oai", 1024),
        ("bfloat16", "plain", "silu", 1),
        ("float32", "plain", "gelu", 1),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHER_TILES),
    ],
)
def test_the_layer_compiles_fits_and_uses_tensor_cores(dtype, weight_format, activation, load):
    p = build(Case(4, 256, 256, 4, 2, dtype, weight_format, activation, bias=True, ranks=(64, 64)))
    with compiling_for_hopper() as kernels:
        optimized.MoELayer(p)(p, gpu_tiling(p.x.dtype, p.gate.format, load, p.slots, p.rank))
    assert {kernel.name for kernel in kernels} == {"align_kernel", "shrink_kernel", "project_kernel", "combine_kernel"}
    assert max(kernel.metadata.shared for kernel in kernels) <= H100_SHARED_BYTES
    for kernel in kernels:
        if kernel.name == "project_kernel":
            assert ("wgmma.mma_async" in kernel.asm["ptx"]) == (dtype != "float32")


@pytest.mark.parametrize("weight_format", [pytest.param("fp8-tensor", marks=pytest.mark.slow), "fp8-block"])
def test_fp8_activations_use_the_fp8_tensor_cores(weight_format):
    p = build(Case(4, 256, 256, 4, 2, weight_format=weight_format, ranks=(16,), fp8_activations=True))
    with compiling_for_hopper() as kernels:
        optimized.MoELayer(p)(p, gpu_tiling(p.x.dtype, "fp8", 64, p.slots, p.rank))
    assert sum("f32.e4m3.e4m3" in kernel.asm["ptx"] for kernel in kernels) == 2


@pytest.mark.parametrize("name", ["gpt-oss-20b", "deepseek-v3"])
def test_the_router_compiles(name):
    with compiling_for_hopper() as kernels:
        optimized.route(PRESETS[name].router, torch.zeros(2, 8 * PRESETS[name].router.top_k))
    assert kernels[0].asm["cubin"].startswith(b"\x7fELF")


def test_the_variants_of_the_formula_compile():
    p = build(
        Case(4, 256, 256, 4, 2, activation="relu2_no_mul", ranks=(16,), weight_on_input=True, shared_intermediate=256)
    )
    with compiling_for_hopper() as kernels:
        optimized.MoELayer(replace(p, shared=None))(replace(p, shared=None), gpu_tiling(p.x.dtype, "plain", 1, 1, 16))
        stages.combine(p.x.repeat(2, 1), p.topk_ids, None, p.experts, None, p.x)
        stages.activate(p.activation, None, p.x)
        by_slot = optimized.align(AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, 16))
        stages.expand(p.x.repeat(2, 1), p.up.lora_b, p.x.repeat(2, 2)[:, ::2], by_slot, Tile(16, 16, 128))
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels)
