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

INLINE Words add_dot_int16(Words total, Words a, Words b) {
  return Words(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
}

INLINE U32x8 fold_to_8(Words x) { return U32x8(low_half(Floats(x))) + U32x8(high_half(Floats(x))); }

}  // namespace pintpot::ISA
