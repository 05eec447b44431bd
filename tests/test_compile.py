"""Everything that runs on a GPU is compiled for each kind of card, which needs no GPU."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from triton.compiler import make_backend

from moecheck import PRESETS, Activation, AlignProblem, Case, Unsupported, build, optimized
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.optimized import cards, nvrtc, stages
from moecheck.optimized.align_cuda import compile_align
from moecheck.optimized.tiling import Tile, choose_tiling
from tests.cards import CARDS, compiling_for, triton_target

TENSOR_MEMORY_COLUMNS = 512  # of sm_100
TENSOR_CORES = {"sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}  # elsewhere, mma.sync
# gfx942's own FP8 has another exponent bias, so there Triton widens ours to float16.
FP8_CORES = {"sm_100": "kind::f8f6f4", "gfx942": "v_mfma"}
# dtype, weight format, activation, and the mean number of pairs an expert, which selects the tiles.
LARGE_MXFP4, SMALL_PLAIN = ("bfloat16", "mxfp4", "swiglu_oai", 1024), ("bfloat16", "plain", "silu", 1)
FLOAT32 = ("float32", "plain", "gelu", 1)
ON_EVERY_CARD = [
    LARGE_MXFP4,
    SMALL_PLAIN,
    FLOAT32,
    ("bfloat16", "plain", "silu", 0.5),
    ("bfloat16", "plain", "silu", 1024),
    ("float16", "mxfp4", "gelu", 1),
    ("bfloat16", "fp8-block", "silu", 1024),
    ("float16", "fp8-channel", "silu", 1),
    ("bfloat16", "int8", "gelu_tanh", 24),
    ("float32", "mxfp4", "silu", 1),
]
WITH_LARGE_TILES = [
    *(("bfloat16", "mxfp4", "swiglu_oai", load) for load in (1, 24, 48)),
    *(("bfloat16", "plain", "silu", load) for load in (24, 48)),
]
LAYERS = [
    *(each for each in itertools.product(CARDS, ON_EVERY_CARD) if CARDS[each[0]].has_fp8 or "fp8" not in each[1][1]),
    *itertools.product(("sm_90", "sm_100"), WITH_LARGE_TILES),
]
QUICK = [
    *itertools.product(("sm_80", "sm_90", "sm_120", "gfx942"), [LARGE_MXFP4]),
    *itertools.product(("sm_90", "sm_100"), [SMALL_PLAIN]),
    ("sm_90", FLOAT32),
]

_SMALL = Case(4, 256, 256, 4, 2, bias=True, ranks=(64, 64))
# Together they have each way to decode a weight, each scaling of inputs, and the other clamps. Beside each is its load.
STORED = {
    "nf4": (replace(_SMALL, weight_format="nf4", activation="situ", input_quantization="mxfp8-floor"), 64),
    "nvfp4": (replace(_SMALL, dtype="float16", weight_format="nvfp4", input_quantization="nvfp4"), 1),
    "int4": (
        replace(_SMALL, weight_format="int4", zero_points=True, activation="swiglu_step", input_quantization="mxfp4"),
        24,
    ),
    "int8": (replace(_SMALL, weight_format="int8", group_size=16, input_quantization="int8-group-truncated"), 64),
    "mxfp8": (
        replace(
            _SMALL, dtype="float32", weight_format="mxfp8", activation="swiglu_clamped", input_quantization="mxfp8"
        ),
        1,
    ),
    "fp8": (replace(_SMALL, weight_format="fp8-block", input_quantization="fp8-tensor", padded_tokens=True), 1),
    "plain": (replace(_SMALL, input_quantization="fnuz-static", weight_on_input=True), 1),
}
QUICK_STORED = [("sm_80", "fp8"), ("sm_90", "int4"), ("gfx942", "nvfp4")]


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


def compiled_layer(arch, p, load):
    with compiling_for(arch) as kernels:
        layer = optimized.MoELayer(p)
        layer(p, choose_tiling(p.x.device, p.x.dtype, layer._backend.format, load, p.slots, p.rank))
    assert_all_fit(kernels, arch)
    return kernels


def assert_all_fit(kernels, arch):
    assert kernels
    for kernel in kernels:
        assert kernel.kernel.startswith(b"\x7fELF")
        assert kernel.metadata.shared <= CARDS[arch].shared_bytes, kernel.name
        assert (getattr(kernel.metadata, "tmem_size", None) or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name


def assembly(kernel):
    return kernel.asm.get("ptx") or kernel.asm["amdgcn"]


@pytest.mark.parametrize("shared", [True, False])
def test_the_cuda_alignment_compiles(shared):
    for ids, slots in itertools.product((torch.int32, torch.int64), repeat=2):
        assert compile_align("sm_90", ids, slots, slots, shared).startswith(b"\x7fELF")
    for arch in ("sm_80", "sm_100", "sm_120"):
        assert compile_align(arch, torch.int32, torch.int32, torch.int32, shared).startswith(b"\x7fELF")


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(RuntimeError, match="no_such_name"):
        nvrtc.compile_cubin("__global__ void f() { no_such_name(); }", "f.cu", "sm_90", {})


@pytest.mark.parametrize(
    ("arch", "dtype", "weight_format", "activation", "load"),
    [slow_unless((arch, layer) in QUICK, arch, *layer) for arch, layer in LAYERS],
)
def test_the_layer_compiles_fits_and_uses_tensor_cores(arch, dtype, weight_format, activation, load):
    case = Case(4, 256, 256, 4, 2, dtype, weight_format, activation, bias=True, ranks=(64, 64))
    kernels = compiled_layer(arch, build(replace(case, group_size=-1) if weight_format == "int8" else case), load)
    assert {kernel.name for kernel in kernels} == {"align_kernel", "shrink_kernel", "project_kernel", "combine_kernel"}
    # NVIDIA's tensor cores would cut float32 to TF32. AMD's matrix cores multiply it in full.
    expected = dtype != "float32" or not CARDS[arch].is_nvidia
    for kernel in kernels:
        if kernel.name == "project_kernel":
            assert (TENSOR_CORES.get(arch, "mma.sync") in assembly(kernel)) == expected


@pytest.mark.parametrize(
    ("arch", "name"), [slow_unless(each in QUICK_STORED, *each) for each in itertools.product(CARDS, STORED)]
)
def test_stored_weights_and_quantized_inputs_compile_fit_and_use_tensor_cores(arch, name):
    case, load = STORED[name]
    kernels = compiled_layer(arch, build(case), load)
    assert "encode_kernel" in {kernel.name for kernel in kernels}
    expected = case.dtype != "float32" or not CARDS[arch].is_nvidia
    matmuls = [kernel for kernel in kernels if kernel.name == "project_stored_kernel"]
    assert [TENSOR_CORES.get(arch, "mma.sync") in assembly(kernel) for kernel in matmuls] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [("swiglu_oai", [(1.25, 2.5, 0.5), (1, 10, 0)]), ("swiglu_clamped", [(1,), (10,)]), ("situ", [(1, 12), (4, 25)])],
)
def test_other_parameters_of_an_activation_need_no_compiling(name, settings):
    rows = torch.zeros(4, 256, dtype=torch.bfloat16)
    with compiling_for("sm_90") as kernels:
        for values in settings:
            stages.activate(Activation.with_parameters(name, values), rows, rows)
    assert kernels[0].hash == kernels[1].hash
    assert "tanh.approx" not in assembly(kernels[0])  # which the contract does not allow


@pytest.mark.parametrize("arch", [slow_unless(False, arch) for arch, card in CARDS.items() if card.has_fp8])
def test_fp8_inputs_that_are_scaled_as_their_weights_are_take_the_fp8_matmul(arch):
    p = build(Case(4, 256, 256, 4, 2, weight_format="fp8-block", ranks=(16,), input_quantization="fp8-group-ue8m0"))
    matmuls = [kernel for kernel in compiled_layer(arch, p, 64) if kernel.name == "project_kernel"]
    assert [FP8_CORES.get(arch, "f32.e4m3.e4m3") in assembly(kernel) for kernel in matmuls] == [True, True]


@pytest.mark.parametrize("weight_format", [slow_unless(False, "fp8-tensor"), "fp8-block"])
@pytest.mark.parametrize(
    "arch", [slow_unless(arch in ("sm_89", "sm_90"), arch) for arch, card in CARDS.items() if card.has_fp8]
)
def test_fp8_activations_use_the_fp8_tensor_cores(arch, weight_format):
    p = build(Case(4, 256, 256, 4, 2, weight_format=weight_format, ranks=(16,), fp8_activations=True))
    instruction = FP8_CORES.get(arch, "f32.e4m3.e4m3")
    matmuls = [kernel for kernel in compiled_layer(arch, p, 64) if kernel.name == "project_kernel"]
    assert [instruction in assembly(kernel) for kernel in matmuls] == [True, True]


@pytest.mark.parametrize("arch", CARDS)
def test_fp8_activations_are_declared_where_triton_compiles_fp8(arch):
    compiles = "fp8e4nv" in make_backend(triton_target(arch)).parse_options({}).supported_fp8_dtypes
    with mock.patch.object(cards, "of", return_value=CARDS[arch]):
        supports = optimized.TARGET.supports
    assert set(supports.weight_formats) == set(WEIGHT_FORMATS)
    assert supports.fp8_activations == compiles


def test_fp8_activations_are_refused_on_a_card_without_fp8():
    p = build(Case(4, 32, 32, 4, 2, weight_format="fp8-tensor", fp8_activations=True))
    with compiling_for("sm_80"), pytest.raises(Unsupported, match=r"fp8_activations needs .* this one is sm_80"):
        optimized.MoELayer(p)


@pytest.mark.gpu
def test_the_card_in_use_is_described_as_triton_sees_it(device):
    from triton.runtime import driver

    card = cards.of(device)
    assert triton_target(card.arch).arch == driver.active.get_current_target().arch
    assert card.shared_bytes == driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@pytest.mark.parametrize("name", ["gpt-oss-20b", "deepseek-v3"])
@pytest.mark.parametrize("arch", [slow_unless(arch != "sm_89", arch) for arch in CARDS])
def test_the_router_compiles(arch, name):
    with compiling_for(arch) as kernels:
        optimized.route(PRESETS[name].router, torch.zeros(2, 8 * PRESETS[name].router.top_k))
    assert_all_fit(kernels, arch)


@pytest.mark.parametrize("arch", [slow_unless(arch != "sm_89", arch) for arch in CARDS])
def test_the_variants_of_the_formula_compile(arch):
    p = build(Case(4, 256, 256, 4, 2, activation="relu2_no_mul", ranks=(16,), weight_on_input=True))
    compiled_layer(arch, p, 1)
    with compiling_for(arch) as kernels:
        stages.combine(p.x.repeat(2, 1), p.topk_ids, None, p.experts, None, p.x)
        stages.activate(p.activation, None, p.x)
        by_slot = optimized.align(AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, 16))
        stages.expand(p.x.repeat(2, 1), p.up.lora_b, p.x.repeat(2, 2)[:, ::2], by_slot, Tile(16, 16, 128))
    assert_all_fit(kernels, arch)
