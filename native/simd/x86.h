// The 256-bit operations that AVX2 and AVX-512 share. portable.h says what each one means.
#pragma once

#include "simd/vectors.h"

// 16-bit multiplies keep pace with 8-bit ones here, so the GEMM uses them: see kernels/gemm.h.
#define PINTPOT_WIDE_GEMM

namespace pintpot::ISA {

INLINE float from_half(uint16_t half) {
  return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}

INLINE uint16_t to_half(float value) {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT));
}

INLINE F32x8 fma8(F32x8 a, F32x8 b, F32x8 c) { return _mm256_fmadd_ps(a, b, c); }

template <class Combine>
INLINE float reduce8(F32x8 x, Combine combine) {
  __m128 half = combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = combine(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(combine(half, _mm_movehdup_ps(half)));
}

INLINE float sum8(F32x8 x) {
  return reduce8(x, [](__m128 a, __m128 b) { return _mm_add_ps(a, b); });
}

INLINE float highest8(F32x8 x) {
  return reduce8(x, [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

INLINE F32x8 widen(uint64_t bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
}

INLINE F32x8 four_of_each(const float* pair) {
  return _mm256_blend_ps(_mm256_set1_ps(pair[0]), _mm256_set1_ps(pair[1]), 0xf0);
}

INLINE U32x8 round8(F32x8 x) { return U32x8(_mm256_cvtps_epi32(x)); }

INLINE __m256i round_and_pack(const float* x, float factor) {
  return _mm256_packs_epi32(__m256i(round8(load<F32x8>(x) * factor)),
                            __m256i(round8(load<F32x8>(x + 8) * factor)));
}

INLINE Bytes round_to_bytes(const float* x, float factor) {
  const __m256i mixed =
      _mm256_packs_epi16(round_and_pack(x, factor), round_and_pack(x + 16, factor));
  return Bytes(_mm256_permutevar8x32_epi32(mixed, __m256i(I32x8{0, 4, 1, 5, 2, 6, 3, 7})));
}

// As int16: values 0-7 and 16-23, the order that unpacking bytes within each half vector gives.
INLINE U16x16 round_to_shorts(const float* x, float factor) {
  const __m256i first = __m256i(round8(load<F32x8>(x) * factor));
  const __m256i second = __m256i(round8(load<F32x8>(x + 16) * factor));
  return U16x16(_mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), 0xd8));
}

INLINE __m256i load_twice(const void* from) {
  return _mm256_broadcastsi128_si256(load<__m128i>(from));
}

INLINE Bytes load_nibbles(const uint8_t* from) {
  return Bytes(U32x8(load_twice(from)) >> U32x8{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
}

INLINE Bytes look_up(const int8_t* table, Bytes nibbles) {
  return Bytes(_mm256_shuffle_epi8(load_twice(table), __m256i(nibbles)));
}

INLINE Bytes spread_bits(uint32_t bits) {
  constexpr int64_t kOnes = 0x0101010101010101;
  const __m256i source = _mm256_setr_epi64x(0, kOnes, 2 * kOnes, 3 * kOnes);
  const __m256i bit = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(bits), source);
  return Bytes(_mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit), bit));
}

// Broadcast loads and blends: the gather instruction is slower on Zen 3.
INLINE Bytes gather4(const int8_t* book, const uint8_t* index) {
  auto entry = [&](int i) { return _mm256_set1_epi32(load<int32_t>(book + 4 * size_t(index[i]))); };
  auto two = [&](int i) { return _mm256_blend_epi32(entry(i), entry(i + 1), 0xaa); };
  auto four = [&](int i) { return _mm256_blend_epi32(two(i), two(i + 2), 0xcc); };
  return Bytes(_mm256_blend_epi32(four(0), four(4), 0xf0));
}

INLINE Bytes gather8(const int8_t* book, const uint16_t* index) {
  auto entry = [&](int i) {
    return _mm256_set1_epi64x(load<int64_t>(book + 8 * size_t(index[i])));
  };
  auto two = [&](int i) { return _mm256_blend_epi32(entry(i), entry(i + 1), 0xcc); };
  return Bytes(_mm256_blend_epi32(two(0), two(2), 0xf0));
}

// Signed bytes 0-7 and 16-23, or else 8-15 and 24-31, as (byte << shift) * factor / 32768, rounded.
INLINE U16x16 scale_bytes(Bytes codes, bool later, int shift, U16x16 factors) {
  const __m256i zero = _mm256_setzero_si256();
  const U16x16 raised = U16x16(later ? _mm256_unpackhi_epi8(zero, __m256i(codes))
                                     : _mm256_unpacklo_epi8(zero, __m256i(codes)));
  return U16x16(_mm256_mulhrs_epi16(__m256i(raised << (shift - 8)), __m256i(factors)));
}

// Stops the compiler from loading a value again for each instruction that uses it.
INLINE void keep_in_register([[maybe_unused]] Words& value) {
#ifndef PINTPOT_EMULATE_AVX512
  asm("" : "+v"(value));
#endif
}

// Lane i of the result is the sum of x[i]. The last two lanes are of no use.
INLINE U32x8 sum_each(const U32x8 (&x)[6]) {
  auto pairs = [](auto a, auto b) { return _mm256_hadd_epi32(__m256i(a), __m256i(b)); };
  const __m256i first = pairs(pairs(x[0], x[1]), pairs(x[2], x[3])), last = pairs(x[4], x[5]);
  const __m256i second = pairs(last, last);
  return U32x8(_mm256_blend_epi32(first, second, 0xf0)) +
         U32x8(_mm256_permute2x128_si256(first, second, 0x21));
}

}  // namespace pintpot::ISA
