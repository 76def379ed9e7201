// How one head's keys or values lie in a page.
//
// Attention is two products, rows[k] times B[k][n]: for keys k is the dimension and n the token,
// for values the other way round. Both keep n in the vector lanes, so neither needs a horizontal
// sum. B is cut into panels of 16 n, so that a product reads memory in order:
//
//   element (k, n) is number ((n / 16) * depth + k) * 16 + n % 16
//
// A codec stores a token, and supplies a Reader that gives the floats at (k, n...).
#pragma once

#include "kernels/quants.h"

namespace pintpot::ISA {

INLINE float largest_in_group(const float* x) {
  Floats largest = abs(load<Floats>(x));
  UNROLL for (int i = kLanes; i < kGroup; i += kLanes) {
    largest = max(largest, abs(load<Floats>(x + i)));
  }
  return highest(largest);
}

enum Side { kKeys, kValues };
constexpr size_t kPanel = 16;

INLINE size_t element(size_t depth, size_t k, size_t n) {
  return (n / kPanel * depth + k) * kPanel + n % kPanel;
}

template <Side kSide>
INLINE size_t element_of(int head_size, int token, int dimension) {
  return kSide == kKeys ? element(head_size, dimension, token)
                        : element(kPageTokens, token, dimension);
}

// Saturates: an infinity in the cache would spoil every later token.
INLINE uint16_t to_finite_half(float value) { return to_half(min(65504.f, max(-65504.f, value))); }

// half elements[64 * head size]
struct HalfCodec {
  static constexpr int kGroupBytes = 2 * kGroup, kElementBytes = 2;

  template <Side kSide>
  static void write(uint8_t* block, int head_size, int token, const float* x) {
    for (int d = 0; d < head_size; ++d) {
      store(block + 2 * element_of<kSide>(head_size, token, d), to_finite_half(x[d]));
    }
  }

  template <Side kSide>
  struct Reader {
    Reader(const uint8_t*, int) {}
    Floats read(const uint8_t* at, size_t, size_t) const { return load_halves(at); }
  };
};

// int8 elements[64 * head size] | half scales[head size / 32][64 tokens]
struct ByteCodec {
  static constexpr int kGroupBytes = kGroup + 2, kElementBytes = 1;

  template <Side kSide>
  static void write(uint8_t* block, int head_size, int token, const float* x) {
    for (int first = 0; first < head_size; first += kGroup) {
      const float scale = largest_in_group(x + first) / 127;
      const Bytes codes = round_to_bytes(x + first, scale > 1e-30f ? 1 / scale : 0);
      for (int d = 0; d < kGroup; ++d)
        block[element_of<kSide>(head_size, token, first + d)] = codes[d];
      store(block + kPageTokens * head_size + 2 * (first / kGroup * kPageTokens + token),
            to_finite_half(scale));
    }
  }

  template <Side kSide>
  struct Reader {
    float scales[kLargestHead / kGroup][kPageTokens];

    Reader(const uint8_t* block, int head_size) {
      const uint8_t* halves = block + kPageTokens * head_size;
      for (int group = 0; group < head_size / kGroup; ++group) {
        for (int t = 0; t < kPageTokens; t += kLanes, halves += 2 * kLanes) {
          store(scales[group] + t, load_halves(halves));
        }
      }
    }

    Floats read(const uint8_t* at, size_t k, size_t n) const {
      return load_int8s(at) * (kSide == kKeys ? load<Floats>(scales[k / kGroup] + n)
                                              : splat<Floats>(scales[n / kGroup][k]));
    }
  };
};

}  // namespace pintpot::ISA
