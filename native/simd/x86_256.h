// What AVX2 and AVX-VNNI share. The including header has named the set.
#pragma once

#include <immintrin.h>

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

INLINE Words load_quads(auto place) {
  return Words(_mm256_set_m128i(load<__m128i>(place(1)), load<__m128i>(place(0))));
}

INLINE Words look_up(const int8_t* table, Words nibbles) {
  return Words(look_up(table, Bytes(nibbles)));
}

INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Words pack_int16(Floats first, Floats second) { return Words(to_int16(first, second)); }
INLINE U32x8 fold_to_8(Words x) { return x; }

}  // namespace pintpot::ISA
