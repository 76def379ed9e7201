// The layout of one head's keys or values in a page, and the float codecs.
//
// Attention is two products, rows[k] times B[k][n]: for keys k is the dimension and n the token,
// for values the other way round. Both keep n in the vector lanes, so neither needs a horizontal
// sum. B is cut into panels of 16 n, so that a product reads memory in order:
//
//   element (k, n) is number ((n / 16) * depth + k) * 16 + n % 16
#pragma once

#include "kernels/attention/table.h"
#include "kernels/elementwise.h"
#include "kernels/kv_codecs/simd.h"

namespace pintpot::ISA {

enum Side { kKeys, kValues };

INLINE size_t element(size_t depth, size_t k, size_t n) {
  return (n / kPanel * depth + k) * kPanel + n % kPanel;
}

template <Side kSide>
INLINE size_t element_of(int head_size, int token, int dimension) {
  return kSide == kKeys ? element(head_size, dimension, token)
                        : element(kPageTokens, token, dimension);
}

// Saturates: an infinity in the cache would spoil every later token.
INLINE float within(float value, float limit) { return min(limit, max(-limit, value)); }
INLINE uint16_t to_finite_half(float value) { return to_half(within(value, 65504.f)); }

// Drops the low bits of a number, with ties going to the even one.
INLINE uint32_t shift_to_nearest(uint32_t bits, int shift) {
  return (bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// A float codec's block is elements[64 * head size]. `Read` is how a product reads them.
struct HalfCodec {
  using Element = uint16_t;
  using Read = F16;
  static Element encode(float value) { return to_finite_half(value); }
};

struct BfloatCodec {
  using Element = uint16_t;
  using Read = BF16;
  static Element encode(float value) {
    value = within(value, 0x1.fep127f);
    return value != value ? 0x7fc0 : shift_to_nearest(load<uint32_t>(&value), 16);
  }
};

// E4M3. Moved to a half's places, its bits give 1/256 of its value.
struct Fp8Codec {
  using Element = uint8_t;
  using Read = F16;
  static constexpr float kScale = 256;

  static Element encode(float value) {
    const float size = min(__builtin_fabsf(value), 448.f);
    const uint32_t code = size < 0x1p-6f ? __builtin_lrintf(size * 0x1p9f)
                                         : shift_to_nearest(load<uint32_t>(&size), 20) - 120 * 8;
    return code | (value < 0) << 7;
  }

  static void to_f16(const uint8_t* codes, size_t count, uint8_t* out) {
    for (size_t at = 0; at < count; at += 16) {
      store(out + 2 * at, (widen_to_int16(codes + at) << 7) & 0xbfff);
    }
  }
};

template <class Codec, Side kSide>
void store_floats(uint8_t* block, int head_size, int token, const float* x) {
  for (int d = 0; d < head_size; ++d) {
    const size_t at = sizeof(typename Codec::Element) * element_of<kSide>(head_size, token, d);
    store(block + at, Codec::encode(x[d]));
  }
}

}  // namespace pintpot::ISA
