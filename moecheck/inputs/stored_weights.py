"""From the tensors that a quantizer wrote to a `Projection`. Codes are repacked, and never rounded again.

Every tensor here has the experts as its first dimension.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.problem import Projection
from moecheck.inputs.quantization_config import QuantizationConfig
from moecheck.inputs.stored_inputs import INPUT_PARTS

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8_FAMILIES = {torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fnuz"}
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # UE8M0: a byte b stands for 2^(b − 127)
# All are multipliers, despite "inv".
_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale", "scales")
_MX_BLOCK, _NVFP4_BLOCK = 32, 16
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word


class _Parts:
    """The tensors of one projection. Each is taken once, so that any that is left over can be refused."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.left = {part: tensor for part, tensor in tensors.items() if part not in INPUT_PARTS}

    def optional(self, *names: str) -> Tensor | None:
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def take(self, *names: str) -> Tensor:
        if (tensor := self.optional(*names)) is None:
            raise InputError(f"it has no {names[0]}")
        return tensor


def to_projection(tensors: dict[str, Tensor], config: QuantizationConfig) -> Projection:
    parts = _Parts(tensors)
    bias = parts.optional("bias")
    if bias is not None and bias.dtype not in _FLOATS:
        raise InputError(f"its bias is {bias.dtype}")
    projection = _from_gptq_or_awq(parts, config) if "qweight" in tensors else _from_rows(parts, config)
    if parts.left:
        raise InputError(f"its {min(parts.left)} has no place in {projection.storage.name} weights")
    return replace(projection, bias=bias)


def _from_rows(parts: _Parts, config: QuantizationConfig) -> Projection:
    """All but GPTQ and AWQ store one row for each output. The dtypes of weight and scales tell the format."""
    if "blocks" in parts.left:
        return Projection(parts.take("blocks").flatten(2), parts.take("scales"), weight_format="mxfp4")
    weight = _matrices(parts.take("weight", "weight_packed"), "weight")
    if weight.dtype in _FLOATS:
        return Projection(weight)
    says_blocks = any(name.endswith("scale_inv") for name in parts.left)
    scales = parts.take(*_SCALES)
    if scales.ndim == 5 and scales.shape[2] == scales.shape[4] == 1:  # ModelOpt's blocks
        scales, says_blocks = scales[:, :, 0, :, 0], True
    if scales.ndim < 3:  # one for the tensor, or for each row
        scales = scales.reshape(len(weight), -1, 1)
    if weight.dtype in _FP8_FAMILIES:
        return _fp8(weight, scales, config, says_blocks)
    if weight.dtype in _FP4_PAIRS and scales.dtype in _EXPONENTS:
        _require_shape("scales", scales, weight.shape[1], 2 * weight.shape[2] // _MX_BLOCK)
        return Projection(weight.view(torch.uint8), scales.view(torch.uint8), weight_format="mxfp4")
    if weight.dtype in _FP4_PAIRS and scales.dtype == torch.float8_e4m3fn:
        return _nvfp4(weight.view(torch.uint8), scales, parts)
    if weight.dtype in (torch.int32, torch.int8) and scales.dtype in _FLOATS:
        return _from_compressed_integers(weight, scales, parts, config)
    raise InputError(f"weights of {weight.dtype} with scales of {scales.dtype} are no known format")


def _fp8(weight: Tensor, scales: Tensor, config: QuantizationConfig, says_blocks: bool) -> Projection:
    _, out, inputs = weight.shape
    family, is_exponent = _FP8_FAMILIES[weight.dtype], scales.dtype in _EXPONENTS
    if is_exponent and scales.shape[1:] == (out, inputs / _MX_BLOCK):
        return Projection(weight, scales.view(torch.uint8), weight_format="mxfp8")
    if not is_exponent and scales.dtype not in _FLOATS:
        raise InputError(f"FP8 weights with scales of {scales.dtype} are no known format")
    blocks = config.of_weights("weight_block_size", "block_structure")
    if blocks and [FP8_BLOCK, FP8_BLOCK] not in blocks:
        raise InputError(f"FP8 experts must have blocks of {FP8_BLOCK}×{FP8_BLOCK}; got {blocks[0]!r:.60}")
    kinds = {(1, 1): "tensor", (out, 1): "channel"}
    grid = (-(-out // FP8_BLOCK), -(-inputs // FP8_BLOCK))
    if grid not in kinds or blocks or says_blocks:
        kinds[grid] = "block-ue8m0" if is_exponent and family == "fp8" else "block"
    if (kind := kinds.get(tuple(scales.shape[1:]))) is None:  # type: ignore[arg-type]
        raise InputError(
            f"scales of {list(scales.shape[1:])} for FP8 weights of {[out, inputs]} are neither one for the tensor, "
            f"one for each row, nor one for each block of {FP8_BLOCK}×{FP8_BLOCK}"
        )
    scales = scales.view(torch.float8_e8m0fnu) if is_exponent else scales
    return Projection(weight, scales.float(), weight_format=f"{family}-{kind}")


def _nvfp4(weight: Tensor, scales: Tensor, parts: _Parts) -> Projection:
    """ModelOpt stores the global scale as a multiplier, and compressed-tensors as a divisor."""
    _require_shape("scales", scales, weight.shape[1], 2 * weight.shape[2] // _NVFP4_BLOCK)
    divisor = parts.optional("weight_global_scale")
    multiplier = parts.take("weight_scale_2").float() if divisor is None else 1 / divisor.float()
    if multiplier.numel() != len(weight):
        raise InputError(f"it needs one global scale for each expert; got {multiplier[0].numel()}")
    return Projection(weight, scales, weight_format="nvfp4", global_scales=multiplier.flatten())


def _from_compressed_integers(weight: Tensor, scales: Tensor, parts: _Parts, config: QuantizationConfig) -> Projection:
    """compressed-tensors' codes and zero points are signed, and get 2^(bits − 1) added where they are packed."""
    zeros, out = parts.optional("weight_zero_point"), weight.shape[1]
    if zeros is None and (symmetric := config.of_weights("symmetric")) and not any(symmetric):
        raise InputError("it has no weight_zero_point, and the quantization config has symmetric = false")
    if weight.dtype == torch.int32:
        inputs = int(parts.take("weight_shape").flatten()[-1])
        bits = _bits(weight.shape[2], inputs)
        codes = _unpacked(weight, bits)
    else:
        bits = 4 if all(each == 4 for each in config.of_weights("num_bits") or [8]) else 8
        codes = _unsigned(weight, bits)
    if scales.shape[1:] == (1, 1):
        scales = scales.expand(-1, out, 1)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpacked(_matrices(zeros, "weight_zero_point").mT, bits).mT[:, :out]
    elif zeros is not None:
        zeros = _unsigned(zeros if zeros.ndim == 3 else zeros.reshape(len(weight), -1, 1), bits).expand(-1, out, -1)
    _refuse_act_order(parts.optional("weight_g_idx"), codes.shape[2], scales.shape[2], "actorder")
    return _integers(codes, scales, zeros, bits, config)


def _from_gptq_or_awq(parts: _Parts, config: QuantizationConfig) -> Projection:
    """Both store [in, out], and pack zero points along the outputs. GPTQ packs its codes along the inputs."""
    if config.method not in ("gptq", "awq"):
        raise InputError("qweight is packed as quant_method says, which must be gptq or awq")
    packed, scales, zeros = (_matrices(parts.take(name), name) for name in ("qweight", "scales", "qzeros"))
    if {packed.dtype, zeros.dtype} != {torch.int32} or scales.dtype not in _FLOATS:
        raise InputError(f"it needs qweight and qzeros of int32, and float scales; got {packed.dtype}, {zeros.dtype}")
    bits = _bits(zeros.shape[2], scales.shape[2])
    packings = ("gemm",) if config.method == "awq" else ("gptq", "gptq_v2")
    keys = ("version", "checkpoint_format", "format") if config.method == "awq" else ("checkpoint_format", "format")
    key = next((key for key in keys if config.settings.get(key)), keys[0])
    if (packing := str(config.settings.get(key) or packings[0]).lower()) not in packings:
        raise config.error(f"has {key} = {packing!r:.60}, and only {' and '.join(packings)} can be read")
    if config.settings.get("is_marlin_format"):
        raise config.error("has is_marlin_format, and only GPTQ's own packing can be read")

    if config.method == "awq":
        if bits != 4:
            raise InputError(f"AWQ has 4 bits, and the shapes say {bits}")
        codes, zeros = (
            _unpacked(each, 4).unflatten(2, (-1, 8))[..., _AWQ_NIBBLES].flatten(2).mT for each in (packed, zeros)
        )
        return _integers(codes, scales.mT, zeros, bits, config)

    codes, zeros, order = _unpacked(packed.mT, bits), _unpacked(zeros, bits).mT, parts.optional("g_idx")
    if order is None and config.settings.get("desc_act") and scales.shape[1] > 1:
        raise config.error("has desc_act, but there is no g_idx to give the order of the inputs")
    _refuse_act_order(order, codes.shape[2], scales.shape[1], "desc_act")
    if packing == "gptq":  # it stores each zero point less one
        if (zeros == 2**bits - 1).any():
            raise InputError(f"qzeros holds {2**bits - 1}, which loaders read as either 0 or {2**bits}")
        zeros = zeros + 1
    if not config.settings.get("sym", True):
        return _integers(codes, scales.mT, zeros, bits, config)
    if (zeros != 2 ** (bits - 1)).any():
        raise config.error(f"says sym, but the zero points in qzeros, read as {packing}, are not {2 ** (bits - 1)}")
    return _integers(codes, scales.mT, None, bits, config)


def _integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, config: QuantizationConfig) -> Projection:
    """From unsigned codes [E, out, in], and scales and zero points [E, out, groups]."""
    (_, out, inputs), groups = codes.shape, scales.shape[2]
    _require_shape("scales", scales, out, groups)
    declared = config.of_weights("group_size", "q_group_size")
    if inputs % groups or (groups > 1 and declared and inputs // groups not in declared):
        raise InputError(
            f"its {inputs} inputs do not fill {groups} groups of {declared[0] if declared else 'one size'}"
        )
    if bits == 4:
        if inputs % 2:
            raise InputError(f"INT4 needs an even number of inputs; got {inputs}")
        return Projection(codes[..., ::2] | codes[..., 1::2] << 4, scales, weight_format="int4", zeros=zeros)
    signed_zeros = None if zeros is None else (zeros ^ 0x80).view(torch.int8)
    return Projection((codes ^ 0x80).view(torch.int8), scales, weight_format="int8", zeros=signed_zeros)


def _refuse_act_order(group_of_input: Tensor | None, inputs: int, groups: int, key: str) -> None:
    in_order = torch.arange(inputs) * groups // inputs
    if group_of_input is not None and (group_of_input.shape[1:] != (inputs,) or (group_of_input != in_order).any()):
        raise InputError(f"it uses act-order ({key}): the inputs that share a scale are not neighbours")


def _bits(words: int, values: int) -> int:
    for bits in (4, 8):
        if 32 * words == bits * values:
            return bits
    raise InputError(f"{values} integers in {words} words of int32 are neither 4 nor 8 bits each")


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """The integers in each row of int32, lowest bits first, as uint8."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    middle = 2 ** (bits - 1)
    if signed.dtype != torch.int8 or int(signed.min()) < -middle or int(signed.max()) >= middle:
        raise InputError(f"it holds other values than signed integers of {bits} bits")
    return signed.view(torch.uint8) + middle


def _matrices(tensor: Tensor, name: str) -> Tensor:
    if tensor.ndim != 3 or not tensor.numel():
        raise InputError(f"its {name} is no matrix, but has the shape {list(tensor.shape[1:])}")
    return tensor


def _require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape[1:] != shape:
        raise InputError(f"its {name} must have the shape {list(shape)}; got {list(tensor.shape[1:])}")
