// The 256-bit operations that all of x86's sets share. portable.h says what each one means.
#pragma once

#include "simd/vectors.h"

// Products of int16 are twice as fast as those of floats here: see int16_gemm.h.
#define PINTPOT_INT16_GEMM

namespace pintpot::ISA {

constexpr bool kSignedDot = false, kFusedFma = true;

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

INLINE F32x8 sum_each(const F32x8 (&x)[8]) {
  auto pairs = [](F32x8 a, F32x8 b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  auto fours = [&](int i) { return pairs(pairs(x[i], x[i + 1]), pairs(x[i + 2], x[i + 3])); };
  const F32x8 first = fours(0), second = fours(4);
  return _mm256_blend_ps(first, second, 0xf0) + _mm256_permute2f128_ps(first, second, 0x21);
}

INLINE float reduce_max8(F32x8 x) {
  return reduce8(x, [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

INLINE F32x8 widen(uint64_t bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
}

// Lanes 0-3 are the first of the pair, and lanes 4-7 the second.
INLINE F32x8 four_of_each(const float* pair) {
  return _mm256_blend_ps(_mm256_set1_ps(pair[0]), _mm256_set1_ps(pair[1]), 0xf0);
}

INLINE F32x8 repeat_pair(const float* pair) { return F32x8(_mm256_set1_pd(load<double>(pair))); }

INLINE F32x8 sort_halves(F32x8 x) {
  return _mm256_permutevar8x32_ps(x, __m256i(I32x8{0, 2, 4, 6, 1, 3, 5, 7}));
}

INLINE F32x8 pair_of_halves(const float* sorted) {
  return F32x8(_mm256_movedup_pd(load<__m256d>(sorted)));
}

INLINE F32x8 splat_f16(const uint8_t* from) {
  return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from)));
}

INLINE F32x8 gather_f16(const uint8_t* first, size_t stride) {
  using I16x8 = int16_t __attribute__((vector_size(16)));
  // No block is under 16 bytes.
  I16x8 halves = I16x8(load<__m128i>(first));
  UNROLL for (int i = 1; i < 8; ++i) halves[i] = load<int16_t>(first + i * stride);
  return _mm256_cvtph_ps(__m128i(halves));
}

INLINE Bytes interleave(Bytes a, Bytes b, bool later) {
  return Bytes(later ? _mm256_unpackhi_epi32(__m256i(a), __m256i(b))
                     : _mm256_unpacklo_epi32(__m256i(a), __m256i(b)));
}

INLINE U32x8 round8(F32x8 x) { return U32x8(_mm256_cvtps_epi32(x)); }

INLINE __m256i round_and_pack(const float* x, float factor) {
  return _mm256_packs_epi32(__m256i(round8(load<F32x8>(x) * factor)),
                            __m256i(round8(load<F32x8>(x + 8) * factor)));
}

INLINE Bytes round_to_int8(const float* x, float factor) {
  const __m256i mixed =
      _mm256_packs_epi16(round_and_pack(x, factor), round_and_pack(x + 16, factor));
  return Bytes(_mm256_permutevar8x32_epi32(mixed, __m256i(I32x8{0, 4, 1, 5, 2, 6, 3, 7})));
}

// As int16: values 0-7 and 16-23, the order that unpacking bytes within each half vector gives.
INLINE U16x16 round_to_int16(const float* x, float factor) {
  const __m256i first = __m256i(round8(load<F32x8>(x) * factor));
  const __m256i second = __m256i(round8(load<F32x8>(x + 16) * factor));
  return U16x16(_mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), 0xd8));
}

// Sixteen floats to the nearest int16, in order.
INLINE U16x16 to_int16(F32x8 first, F32x8 second) {
  const __m256i mixed = _mm256_packs_epi32(__m256i(round8(first)), __m256i(round8(second)));
  return U16x16(_mm256_permute4x64_epi64(mixed, 0xd8));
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

// A broadcast of floats from memory takes no vector unit, where one of integers does on Zen.
INLINE Bytes spread_bits(uint32_t bits) {
  constexpr int64_t kOnes = 0x0101010101010101;
  const __m256i source = _mm256_setr_epi64x(0, kOnes, 2 * kOnes, 3 * kOnes);
  const __m256i bit = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(_mm256_set1_ps(load<float>(&bits))), source);
  return Bytes(_mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit), bit));
}

// The gather instruction is slower on Zen 3. Loads are the limit, so indices are read in twos.
INLINE Bytes gather4(const int8_t* codebook, const uint8_t* index) {
  auto entry = [&](size_t at) { return load<float>(codebook + 4 * at); };
  auto four = [&](int i) INLINED {
    uint32_t first = load<uint16_t>(index + i), second = load<uint16_t>(index + i + 2);
    asm("" : "+r"(first), "+r"(second));
    __m128 entries = _mm_set_ss(entry(first & 255));
    entries[1] = entry(first >> 8);
    entries[2] = entry(second & 255);
    entries[3] = entry(second >> 8);
    return entries;
  };
  return Bytes(_mm256_set_m128(four(4), four(0)));
}

INLINE Bytes gather4_interleaved(const int8_t* codebook, const uint8_t* index, bool later) {
  auto entry = [&](size_t at) { return load<float>(codebook + 4 * at); };
  auto four = [&](int i) INLINED {
    uint32_t even = load<uint16_t>(index + i), odd = load<uint16_t>(index + i + 8);
    asm("" : "+r"(even), "+r"(odd));
    __m128 entries = _mm_set_ss(entry(even & 255));
    entries[1] = entry(odd & 255);
    entries[2] = entry(even >> 8);
    entries[3] = entry(odd >> 8);
    return entries;
  };
  return Bytes(_mm256_set_m128(four(4 + 2 * later), four(2 * later)));
}

INLINE Bytes gather8(const int8_t* codebook, const uint16_t* index) {
  auto entry = [&](int i) {
    return _mm256_set1_epi64x(load<int64_t>(codebook + 8 * size_t(index[i])));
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
INLINE void keep_in_register([[maybe_unused]] auto& value) {
#ifndef PINTPOT_EMULATE_AVX512
  asm("" : "+v"(value));
#endif
}

// The same, and stops it from moving this result past others.
INLINE void keep_in_order([[maybe_unused]] auto& value) {
#ifndef PINTPOT_EMULATE_AVX512
  asm volatile("" : "+v"(value));
#endif
}

// A broadcast of floats from memory takes no vector unit, where one of integers does on Zen.
INLINE Words broadcast_word(const void* from) {
  if constexpr (kLanes == 8) return Words(splat<Floats>(load<float>(from)));
  return splat<Words>(load<uint32_t>(from));
}

// The products of neighbouring pairs of int16.
INLINE U32x8 dot_int16(U16x16 a, U16x16 b) {
  return U32x8(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// Each lane's low half, twice.
INLINE U32x8 repeat_int16(U32x8 x) {
  const U32x8 source = U32x8{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
  return U32x8(_mm256_shuffle_epi8(__m256i(x), __m256i(source)));
}

INLINE U32x4 add_halves(U32x8 x) {
  return U32x4(_mm256_castsi256_si128(__m256i(x))) + U32x4(_mm256_extracti128_si256(__m256i(x), 1));
}

INLINE uint32_t sum8(U32x8 x) {
  U32x4 half = add_halves(x);
  half += U32x4(_mm_shuffle_epi32(__m128i(half), 0x4e));
  return (half + U32x4(_mm_shuffle_epi32(__m128i(half), 0xb1)))[0];
}

// Lane i of the result is the sum of x[i].
INLINE U32x4 sum_each(const U32x8 (&x)[4]) {
  auto pairs = [](U32x8 a, U32x8 b) {
    return U32x8(_mm256_shuffle_ps(F32x8(a), F32x8(b), 0x88)) +
           U32x8(_mm256_shuffle_ps(F32x8(a), F32x8(b), 0xdd));
  };
  return add_halves(pairs(pairs(x[0], x[1]), pairs(x[2], x[3])));
}

}  // namespace pintpot::ISA
