// AVX2 with FMA and F16C. portable.h says what each operation means.
#pragma once

#include <immintrin.h>

#define ISA avx2
namespace pintpot::ISA {
constexpr int kLanes = 8;
}
#include "simd/x86.h"

namespace pintpot::ISA {

INLINE Floats fma(Floats a, Floats b, Floats c) { return fma8(a, b, c); }
INLINE float sum(Floats x) { return sum8(x); }
INLINE float reduce_max(Floats x) { return reduce_max8(x); }
INLINE Floats load_f16(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE Floats load_bf16(const uint8_t* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}

template <int kBits>
INLINE I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  auto twos = [](Bytes w, Bytes x) { return _mm256_maddubs_epi16(__m256i(w), __m256i(x)); };
  auto fours = [](__m256i x) { return I32x8(_mm256_madd_epi16(x, _mm256_set1_epi16(1))); };
  const __m256i a = twos(first, by_first), b = twos(second, by_second);
  return kBits < 8 ? fours(_mm256_add_epi16(a, b)) : fours(a) + fours(b);
}

constexpr bool kFusedDot = false;  // whether the next function is one instruction

// total + the products of neighbouring pairs of int16, wrapping round.
INLINE Words add_dot_int16(Words total, Words a, Words b) {
  total += Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  keep_in_register(total);  // or GCC gathers the products first, and runs out of registers
  return total;
}

INLINE U32x8 fold_to_8(Words x) { return x; }

}  // namespace pintpot::ISA
