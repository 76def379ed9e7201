// Plain C++, for any CPU. It is also the definition of what the other headers must compute.
#pragma once

#include <cmath>

#define ISA portable
namespace pintpot::ISA {
constexpr int kLanes = 4;
}
// Copies of these loops in every tile would triple the time that the build takes.
#define LOOP inline __attribute__((noinline))
#include "simd/vectors.h"

namespace pintpot::ISA {

INLINE float from_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * rest;
  const uint32_t bits = sign | ((rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000));
  return load<float>(&bits);
}

// The value lies within +-65504, or is NaN.
INLINE uint16_t to_half(float value) {
  if (value != value) return 0x7e00;
  const uint32_t bits = load<uint32_t>(&value), rest = bits & 0x7fffffff;
  const uint32_t sign = (bits >> 16) & 0x8000;
  if (rest < 0x38800000) return sign | uint32_t(std::lrintf(std::fabs(value) * 0x1p24f));
  return sign | ((rest - 0x38000000 + 0xfff + ((rest >> 13) & 1)) >> 13);
}

template <class Vector, class Lane>
INLINE Vector from_lanes(Lane lane) {
  Vector out;
  for (unsigned i = 0; i < sizeof out / sizeof out[0]; ++i) out[i] = lane(i);
  return out;
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE F32x8 fma8(F32x8 a, F32x8 b, F32x8 c) { return a * b + c; }
INLINE Floats sqrt(Floats x) {
  return from_lanes<Floats>([&](int i) { return std::sqrt(x[i]); });
}
INLINE float sum(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
INLINE float reduce_max(Floats x) { return max(max(x[0], x[2]), max(x[1], x[3])); }
INLINE float sum8(F32x8 x) {
  return sum(Floats{x[0] + x[4], x[1] + x[5], x[2] + x[6], x[3] + x[7]});
}

INLINE Floats load_f16(const uint8_t* from) {
  return from_lanes<Floats>([&](int i) { return from_half(load<uint16_t>(from + 2 * i)); });
}

INLINE Floats load_bf16(const uint8_t* from) {
  return Floats(from_lanes<Words>([&](int i) { return load<uint16_t>(from + 2 * i); }) << 16);
}

// Needed only where PINTPOT_INT16_GEMM is not defined.
INLINE Floats load_int8(const uint8_t* from) {
  return from_lanes<Floats>([&](int i) { return int8_t(from[i]); });
}

// Eight signed bytes as floats.
LOOP F32x8 widen(uint64_t bytes) {
  return from_lanes<F32x8>([&](int i) { return int8_t(bytes >> 8 * i); });
}

LOOP F32x8 sum_each(const F32x8 (&x)[8]) {
  return from_lanes<F32x8>([&](int i) { return sum8(x[i]); });
}

// Eight float16, `stride` bytes apart.
LOOP F32x8 gather_f16(const uint8_t* first, size_t stride) {
  return from_lanes<F32x8>([&](int i) { return from_half(load<uint16_t>(first + i * stride)); });
}

INLINE F32x8 splat_f16(const uint8_t* from) {
  return splat<F32x8>(from_half(load<uint16_t>(from)));
}

// Words of four bytes from each in turn: a0 b0 a1 b1 a4 b4 a5 b5, or later a2 b2 a3 b3 a6 b6 a7 b7.
LOOP Bytes interleave(Bytes a, Bytes b, bool later) {
  return Bytes(from_lanes<U32x8>(
      [&](int i) { return U32x8(i % 2 ? b : a)[i / 4 * 4 + 2 * later + i % 4 / 2]; }));
}

// The scales of two interleaved groups, lane by lane.
INLINE F32x8 repeat_pair(const float* pair) {
  return from_lanes<F32x8>([&](int i) { return pair[i % 2]; });
}

// For a scale on each half of a group: the first halves' of four groups, then the second halves'.
INLINE F32x8 sort_halves(F32x8 x) {
  return from_lanes<F32x8>([&](int i) { return x[i % 4 * 2 + i / 4]; });
}

// `repeat_pair` for scales in that order. It may read eight floats.
INLINE F32x8 pair_of_halves(const float* sorted) {
  return from_lanes<F32x8>([&](int i) { return sorted[i / 4 * 4 + i % 2]; });
}

// A hint to the compiler, where registers are few.
INLINE void keep_in_register(auto&) {}

// 32 products, rounded to the nearest int8. They lie within +-127, or are NaN.
LOOP Bytes round_to_int8(const float* x, float factor) {
  return from_lanes<Bytes>([&](int i) { return uint8_t(std::lrintf(x[i] * factor)); });
}

// The low nibbles of 16 bytes, then the high ones.
LOOP Bytes load_nibbles(const uint8_t* from) {
  return from_lanes<Bytes>([&](int i) { return (from[i % 16] >> (i / 16 * 4)) & 15; });
}

LOOP Bytes look_up(const int8_t* table, Bytes nibbles) {
  return from_lanes<Bytes>([&](int i) { return table[nibbles[i]]; });
}

// Byte i is 0xff if bit i is set.
LOOP Bytes spread_bits(uint32_t bits) {
  return from_lanes<Bytes>([&](int i) { return uint8_t(-((bits >> i) & 1)); });
}

// Eight entries of four bytes from a codebook.
LOOP Bytes gather4(const int8_t* codebook, const uint8_t* index) {
  return Bytes(from_lanes<U32x8>([&](int i) { return load<uint32_t>(codebook + 4 * index[i]); }));
}

// interleave(gather4(book, index), gather4(book, index + 8), later)
LOOP Bytes gather4_interleaved(const int8_t* codebook, const uint8_t* index, bool later) {
  return interleave(gather4(codebook, index), gather4(codebook, index + 8), later);
}

// Four entries of eight bytes.
LOOP Bytes gather8(const int8_t* codebook, const uint16_t* index) {
  Bytes out;
  for (int i = 0; i < 4; ++i) std::memcpy((char*)&out + 8 * i, codebook + 8 * index[i], 8);
  return out;
}

// Whether the dot products take their weights as signed.
constexpr bool kSignedDot = false;
// Whether `add_dots` exists: a dot product of bytes that adds to a sum, and never saturates.
constexpr bool kFusedDot = true;
// Whether `fma` rounds only once.
constexpr bool kFusedFma = false;
// Tokens in a tile of the int8 GEMM. Each takes four registers.
constexpr int kGemmTokens = 1;

// Sixteen bytes for each four lanes, from place(0), place(1) and so on.
INLINE Words load_quads(auto place) { return load<Words>(place(0)); }

LOOP Words look_up(const int8_t* table, Words nibbles) {
  uint8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

// In each lane, sums + its four weights times one word of 32 signed bytes, which kUses calls share.
template <int kUses>
INLINE Ints add_dots(Ints sums, Words weights, const int8_t* group, int word) {
  using I16x8 = int16_t __attribute__((vector_size(16)));
  UNROLL for (int i = 0; i < 2; ++i) {
    const uint32_t pair = uint16_t(group[4 * word + i]) | uint32_t(group[4 * word + i + 2]) << 16;
    const Words products = Words(I16x8(weights >> 8 * i & 0x00ff00ff) * I16x8(splat<Words>(pair)));
    sums += (Ints(products << 16) >> 16) + (Ints(products) >> 16);
  }
  return sums;
}

// In each lane, the sum of its four products in both pairs of vectors. Weights have kBits bits.
// Activations lie within +-127, and the sum of an even one and the next within +-128.
template <int kBits>
LOOP I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  return from_lanes<I32x8>([&](int i) {
    int total = 0;
    for (int j = 4 * i; j < 4 * i + 4; ++j) {
      total += first[j] * int8_t(by_first[j]) + second[j] * int8_t(by_second[j]);
    }
    return total;
  });
}

}  // namespace pintpot::ISA
