// AVX-512 (F, BW, DQ, VL) with VNNI. portable.h and avx2.h say what each operation means.
#pragma once

#include <immintrin.h>
#ifdef PINTPOT_EMULATE_AVX512
#include "tests/emulated_avx512.h"
#endif

#define ISA avx512
namespace pintpot::ISA {
constexpr int kLanes = 16;
}
#include "simd/x86.h"

namespace pintpot::ISA {

INLINE F32x8 low_half(Floats x) { return _mm512_castps512_ps256(x); }
INLINE F32x8 high_half(Floats x) {
  return F32x8(_mm512_extracti64x4_epi64(_mm512_castps_si512(x), 1));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float sum(Floats x) { return sum8(low_half(x) + high_half(x)); }
INLINE float reduce_max(Floats x) { return reduce_max8(max(low_half(x), high_half(x))); }
INLINE Floats load_f16(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

INLINE Floats load_bf16(const uint8_t* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}

template <int kBits>
INLINE I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  const __m256i sums =
      _mm256_dpbusd_epi32(_mm256_setzero_si256(), __m256i(first), __m256i(by_first));
  return I32x8(_mm256_dpbusd_epi32(sums, __m256i(second), __m256i(by_second)));
}

constexpr bool kFusedDot = true;
constexpr int kGemmTokens = 6;

INLINE Words load_quads(auto place) {
  __m512i quads = _mm512_castsi128_si512(load<__m128i>(place(0)));
  quads = _mm512_inserti32x4(quads, load<__m128i>(place(1)), 1);
  quads = _mm512_inserti32x4(quads, load<__m128i>(place(2)), 2);
  return Words(_mm512_inserti32x4(quads, load<__m128i>(place(3)), 3));
}

LOOP Words look_up(const int8_t* table, Words nibbles) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
}

template <int kUses>
LOOP Ints add_dots(Ints sums, Words weights, const int8_t* group, int word) {
  const Words x = broadcast_word(group + 4 * word);
  // After a volatile asm, Clang would load both operands again.
#if defined(PINTPOT_EMULATE_AVX512) || defined(__clang__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
#else
  // Through the intrinsic, GCC copies the sums from register to register, and spills them.
  if constexpr (kUses > 1) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  } else {
    const auto& four = *reinterpret_cast<const int8_t (*)[4]>(group + 4 * word);
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(four));
  }
  return sums;
#endif
}

LOOP Words add_dot_int16(Words total, Words a, Words b) {
#ifdef PINTPOT_EMULATE_AVX512
  return Words(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
#else
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#endif
}

INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

// To the nearest int16, in order.
INLINE Words pack_int16(Floats first, Floats second) {
  const __m512i mixed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
  return Words(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), mixed));
}

INLINE U32x8 fold_to_8(Words x) { return U32x8(low_half(Floats(x))) + U32x8(high_half(Floats(x))); }

}  // namespace pintpot::ISA
