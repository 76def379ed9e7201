// AVX-512 for a CPU that has only AVX2, so that its kernels can be tested there.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
// As in portable.h: inlined, the emulation would take minutes to compile.
#define LOOP inline __attribute__((noinline))
// Conversions that SIMDe 0.7 lacks.
using Uint16x16 = unsigned short __attribute__((vector_size(32)));
using Int32x16 = int __attribute__((vector_size(64)));
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector(Uint16x16(x), Int32x16)
#define _mm512_cvtph_ps(x)                                                                         \
  __builtin_shufflevector(_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)),                         \
                          _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)), 0, 1, 2, 3, 4, 5, 6, 7, \
                          8, 9, 10, 11, 12, 13, 14, 15)
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(x)                                                                      \
  __builtin_shufflevector(_mm256_cvtps_epi32(low_half(x)), _mm256_cvtps_epi32(high_half(x)), 0, 1, \
                          2, 3, 4, 5, 6, 7)
