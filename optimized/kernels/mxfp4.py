"""Decoding the MXFP4 layout of packing.py in registers, straight into the tensor cores' operand."""

import triton
import triton.language as tl


@triton.jit
def _decode_block(
    words: tl.tensor, scales: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """One of the tile's four scale blocks, [rows, 32].

    A code whose bits are put in a float's sign, lowest two exponent bits and top mantissa bit is its own
    value times a tiny power of two, the subnormal ½ included. The stored scale makes up for that power.
    """
    if BLOCK < 3:
        bits = (words << (3 * BLOCK)) & 0x81C081C0
    else:
        bits = ((words << 1) & 0x80008000) | ((words >> 5) & 0x01000100) | ((words >> 4) & 0x00C000C0)
    exponent = (scales >> (8 * BLOCK)) & 0xFF
    if tl.float16 == DTYPE:
        bits = (bits & 0x80008000) | ((bits & 0x01C001C0) << 3)
        scale = (exponent << 10).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        scale = (exponent << 7).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    if PTX:  # the same split as below, which the compiler would follow with two byte shuffles a word
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [bits], (tl.uint16, tl.uint16), is_pure=True, pack=1
        )
    else:
        low, high = bits.to(tl.uint16), (bits >> 16).to(tl.uint16)
    values = tl.join(low, high).reshape(words.shape[0], 32).to(scale.dtype, bitcast=True)
    return (values * scale[:, None]).to(DTYPE)


@triton.jit
def decode_tile(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Words [rows, 16] and scale words [rows] to [rows, 128]. The joins only rename registers."""
    words, scales = words.to(tl.uint32, bitcast=True), scales.to(tl.uint32, bitcast=True)
    even = tl.join(_decode_block(words, scales, 0, DTYPE, PTX), _decode_block(words, scales, 2, DTYPE, PTX))
    odd = tl.join(_decode_block(words, scales, 1, DTYPE, PTX), _decode_block(words, scales, 3, DTYPE, PTX))
    return tl.join(even, odd).permute(0, 2, 3, 1).reshape(words.shape[0], 128)
