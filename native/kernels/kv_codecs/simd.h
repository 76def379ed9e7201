// The vector operations that only the KV codecs need.
#pragma once

#include "simd/vectors.h"

namespace pintpot::ISA {

// Sixteen signed bytes.
INLINE U16x16 widen_to_int16(const uint8_t* from) {
#ifdef PINTPOT_INT16_GEMM
  return U16x16(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  using I8x16 = int8_t __attribute__((vector_size(16)));
  return U16x16(__builtin_convertvector(load<I8x16>(from), I16x16));
#endif
}

// 32 fields of kBits bits, from 4 * kBits bytes. The lowest field of every byte comes first.
template <int kBits>
INLINE Bytes load_fields(const uint8_t* from) {
  if constexpr (kBits == 4) {
    return load_nibbles(from);
  } else if constexpr (kBits == 2) {
    using U64x4 = uint64_t __attribute__((vector_size(32)));
    return Bytes(splat<U64x4>(load<uint64_t>(from)) >> U64x4{0, 2, 4, 6} & 0x0303030303030303);
  } else {
    return Bytes(splat<U32x8>(load<uint32_t>(from)) >> U32x8{0, 1, 2, 3, 4, 5, 6, 7} & 0x01010101);
  }
}

template <int kBits>
INLINE void store_field(uint8_t* to, int index, unsigned field) {
  constexpr unsigned kMask = (1 << kBits) - 1;
  const int shift = index / (4 * kBits) * kBits;
  uint8_t& byte = to[index % (4 * kBits)];
  byte = (byte & ~(kMask << shift)) | (field & kMask) << shift;
}

#ifdef PINTPOT_INT16_GEMM
// Words of (first[n], second[n]) as int16, for n from 0 to 15, from two rows of 16 signed bytes.
INLINE void pair_rows(const uint8_t* rows, uint8_t* out) {
  const __m128i first = load<__m128i>(rows), second = load<__m128i>(rows + 16);
  store(out, _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(first, second)));
  store(out + 32, _mm256_cvtepi8_epi16(_mm_unpackhi_epi8(first, second)));
}
#endif

}  // namespace pintpot::ISA
