// A step's weights as they are stored, to the tensor cores' left operands. hopper/fragments.py packs them.
#pragma once
#include "ptx.cuh"

// The values of WEIGHTS. In 4 bits, a strip's step is 4,096 bytes of codes, and behind them its scales.
#define PLAIN 0
#define MXFP4 1
#define NVFP4 2
#define INT4 3
#define INT4_ZEROS 4
#define FP8 5  // goes to the tensor cores as it is. Behind a step's codes is a float32 scale for each side

constexpr int CODE_BYTES = WEIGHTS == FP8 ? 16384 : 4096;
constexpr u32 BOTH = 0x00010001;  // times a 16-bit pattern, gives a pair of it

template <class T>
__device__ T read(const char* strip, int offset, int index) {
  return reinterpret_cast<const T*>(strip + offset)[index];
}
__device__ u32 byte_of(u32 word, int which) { return __byte_perm(word, 0, 0x4440 + which); }

// An E2M1 code whose bits are in a float's sign, lowest two exponent bits and top mantissa bit is its own value times a
// tiny power of two, the subnormal ½ included. The stored scale makes up for that power.
__device__ u32 scaled(u32 bits, u32 scales) {
  return multiply_pairs(FLOAT16 ? (bits & 0x80008000) | ((bits & 0x01C001C0) << 3) : bits, scales);
}

// Eight E2M1 codes, interleaved as in packing.py, to a thread's share of a 64 × 16 operand. Its two rows have a scale each.
__device__ uint4 decode_floats(u32 word, u32 upper, u32 lower) {
  constexpr u32 CODE = 0x81C081C0;
  const u32 last = ((word << 1) & 0x80008000) | ((word >> 5) & 0x01000100) | ((word >> 4) & 0x00C000C0);
  return {scaled(word & CODE, upper), scaled((word << 3) & CODE, lower), scaled((word << 6) & CODE, upper),
          scaled(last, lower)};
}

// An integer in the low bits of 128, or in float16 of 1,024, is that much more than itself. So is a zero point, and
// their difference is exact. Only the product with the scale is rounded.
constexpr u32 OFFSET = FLOAT16 ? 0x6400 : 0x4300;
__device__ uint4 decode_integers(u32 word, const u32* zeros, const u32* scales) {
  auto pair = [&](int nth) {
    const u32 codes = mask_and_set(word >> 4 * nth, 0xF * BOTH, OFFSET * BOTH);
    return multiply_pairs(subtract_pairs(codes, zeros[nth % 2]), scales[nth % 2]);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// The same in half the instructions, for bfloat16 and a zero point of 8. A code in the low byte is itself times 2⁻¹³³, and
// the stored scale makes up for that. Eight times a scale is exact, so one multiply-add rounds as the two steps above do.
__device__ uint4 decode_symmetric(u32 word, const u32* scales) {
  auto pair = [&](int nth) {
    const int place = nth % 2 * 4;
    const u32 codes = word >> nth / 2 * 8 & (0xF << place) * BOTH, minus_eight = (0x8000 | 8 << place) * BOTH;
    return multiply_add_pairs(codes, scales[nth % 2], multiply_pairs(minus_eight, scales[nth % 2]));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Half a step, which is two units of two sides, for one of a team's 128 threads. Its quad shares four rows' scales.
struct Half {
  uint4 words[WEIGHTS == PLAIN || WEIGHTS == FP8 ? 4 : 1];
  uint2 scales;
  u32 zeros;
};

__device__ __forceinline__ Half load_half(const char* strip, int half, int thread) {
  constexpr int WORDS = sizeof(Half::words) / sizeof(uint4);
  const int quad = half * 32 + thread / 4;
  Half stored = {};
#pragma unroll
  for (int i = 0; i < WORDS; ++i) stored.words[i] = read<uint4>(strip, 0, (WORDS * half + i) * 128 + thread);
  if (WEIGHTS == MXFP4) stored.scales.x = read<u32>(strip, CODE_BYTES, quad);
  else if (WEIGHTS == FP8) stored.scales.x = read<u32>(strip, CODE_BYTES, half);  // of that side, for both halves
  else if (WEIGHTS != PLAIN) stored.scales = read<uint2>(strip, CODE_BYTES, quad);
  stored.zeros = WEIGHTS == INT4_ZEROS ? read<u32>(strip, CODE_BYTES + 512, quad) : 0x08080808;
  return stored;
}

__device__ __forceinline__ void decode_half(uint4 (&a)[4], const Half& stored) {
#if WEIGHTS == PLAIN || WEIGHTS == FP8
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = stored.words[i];
#else
  const uint4 words = stored.words[0];
  u32 scales[4];
#endif

#if WEIGHTS == MXFP4
#pragma unroll
  for (int row = 0; row < 4; ++row) scales[row] = byte_of(stored.scales.x, row) * (FLOAT16 ? 0x0400 * BOTH : 0x0080 * BOTH);
  a[0] = decode_floats(words.x, scales[0], scales[1]), a[1] = decode_floats(words.y, scales[2], scales[3]);
  a[2] = decode_floats(words.z, scales[0], scales[1]), a[3] = decode_floats(words.w, scales[2], scales[3]);
#elif WEIGHTS == NVFP4
  // A scale's byte is five bits of exponent, from 0 for 2⁻⁹, and three of mantissa. A code times that is exact.
  constexpr u32 PLACE = (FLOAT16 ? 1 << 7 : 1 << 4) * BOTH, LEAST = (FLOAT16 ? 13 << 10 : 236 << 7) * BOTH;
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
#pragma unroll
    for (int row = 0; row < 4; ++row) scales[row] = byte_of(unit ? stored.scales.y : stored.scales.x, row) * PLACE + LEAST;
    a[2 * unit] = decode_floats(unit ? words.z : words.x, scales[0], scales[1]);
    a[2 * unit + 1] = decode_floats(unit ? words.w : words.y, scales[2], scales[3]);
  }
#elif WEIGHTS == INT4 || WEIGHTS == INT4_ZEROS
  u32 zeros[4];
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    scales[row] = __byte_perm(row < 2 ? stored.scales.x : stored.scales.y, 0, row % 2 ? 0x3232 : 0x1010);
    zeros[row] = __byte_perm(stored.zeros, OFFSET, 0x5050 + 0x0101 * row);
  }
  auto decode = [&](u32 word, int row) {
    return WEIGHTS == INT4 && !FLOAT16 ? decode_symmetric(word, scales + row) : decode_integers(word, zeros + row, scales + row);
  };
  a[0] = decode(words.x, 0), a[1] = decode(words.y, 2), a[2] = decode(words.z, 0), a[3] = decode(words.w, 2);
#endif
}
