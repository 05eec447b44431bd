"""Each decoder gives the values of a library that writes its format."""

import pytest
import torch

from moecheck import Projection, reference

WEIGHT = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)) + 0.4


def assert_decodes_to(theirs, weight, scales, name, **more):
    q = Projection(weight[None], scales[None], weight_format=name, **more)
    for ours in (q.dense(0), reference.weight(q, 0).float()):
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-22, atol=0)
    assert (theirs - WEIGHT).norm() < 0.2 * WEIGHT.norm()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_integers_in_groups_against_compressed_tensors(bits, symmetric):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization.utils import calculate_qparams

    settings = quantization.QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="group", group_size=64)
    scales, zeros = calculate_qparams(*WEIGHT.view(16, 4, 64).aminmax(dim=2), settings)
    codes = quantization.quantize(WEIGHT, scales, zeros, settings, dtype=torch.int8)
    theirs = quantization.dequantize(codes, scales, zeros, settings)
    if bits == 4:
        codes, zeros = pack_to_int32(codes, 4).view(torch.uint8), (zeros + 8).to(torch.uint8)
    assert_decodes_to(theirs, codes, scales, f"int{bits}", zeros=None if symmetric else zeros[None])


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_mx_against_torchao(name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    stored = mx.MXTensor.to_mx(WEIGHT, torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2, 32)
    assert_decodes_to(stored.dequantize(torch.float32), stored.qdata, stored.scale.view(torch.uint8), name)


def test_nvfp4_against_torchao():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    whole = WEIGHT.abs().max() / (448 * 6)
    stored = nvfp4.NVFP4Tensor.to_nvfp4(WEIGHT, per_tensor_scale=whole)
    assert_decodes_to(stored.dequantize(torch.float32), stored.qdata, stored.scale, "nvfp4", global_scales=whole[None])


def test_nf4_against_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(WEIGHT, blocksize=64, quant_type="nf4")
    assert_decodes_to(functional.dequantize_4bit(packed, state), packed.view(16, 128), state.absmax.view(16, 4), "nf4")


@pytest.mark.parametrize(("name", "dtype"), [("fp8-block-ue8m0", "float8_e4m3fn"), ("fnuz-block", "float8_e4m3fnuz")])
def test_fp8_blocks_against_torchao(name, dtype):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    dtype, scales = getattr(torch, dtype), torch.tensor([[2.0**-5, 2.0**-4]])
    codes = primitives._quantize_affine_float8(WEIGHT, scales, dtype)
    assert_decodes_to(primitives._dequantize_affine_float8(codes, scales), codes, scales, name)
