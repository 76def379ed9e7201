// AVX2 with FMA and F16C. portable.h says what each operation means.
#pragma once

#define ISA avx2
#include "simd/x86_256.h"

namespace pintpot::ISA {

template <int kBits>
INLINE I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  auto twos = [](Bytes w, Bytes x) { return _mm256_maddubs_epi16(__m256i(w), __m256i(x)); };
  auto fours = [](__m256i x) { return I32x8(_mm256_madd_epi16(x, _mm256_set1_epi16(1))); };
  const __m256i a = twos(first, by_first), b = twos(second, by_second);
  return kBits < 8 ? fours(_mm256_add_epi16(a, b)) : fours(a) + fours(b);
}

constexpr bool kFusedDot = false;
constexpr int kGemmTokens = 2;

// In place of `add_dots`, the int8 GEMM has these.
#define PINTPOT_NARROW_SUMS

// `broadcast_word`, kept in its place. GCC would load early, and broadcast on a vector unit.
INLINE Words load_word(const void* from) {
  Words word;
  asm volatile("vbroadcastss %1, %0" : "=x"(word) : "m"(*static_cast<const char (*)[4]>(from)));
  return word;
}

// The products of neighbouring pairs of unsigned weights and signed activations.
INLINE U16x16 dot_pairs(Words weights, Words x) {
  return U16x16(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
}

// As signed values.
INLINE Ints add_pairs(U16x16 x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}

// total + the products of neighbouring pairs of int16, wrapping round.
INLINE Words add_dot_int16(Words total, Words a, Words b) {
  total += Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  keep_in_register(total);  // or GCC gathers the products first, and runs out of registers
  return total;
}

}  // namespace pintpot::ISA
