// The codecs that keep an int8 level for each value, and a scale for each group of a head:
//
//   row pairs[2 * head size] | scales[groups][64 tokens]
//
// A row pair is 32 elements: rows k and k + 1 of a panel (see floats.h). q8_0 keeps that order.
// The others keep (k, n), (k, n + 8), (k + 1, n), (k + 1, n + 8) for each n under 8, so that shifts
// alone make pairs of int16. Codes of 5 or 3 bits are split: the low bits of all 32, then the top.
#pragma once

#include "kernels/kv_codecs/floats.h"

namespace pintpot::ISA {

constexpr int kRowPair = 2 * kPanel, kMaxGroup = 128;

inline void round_to_levels(const float* x, int count, float scale, uint8_t* codes) {
  for (int at = 0; at < count; at += kGroup) {
    store(codes + at, round_to_int8(x + at, inverse_of(scale)));
  }
}

// ggml's blocks of 32. `encode` gives a group's codes, and its scale as the bits of a half.
template <int kCodeBits, bool kRowByRow = false>
struct BlockCodec {
  static constexpr int kBits = kCodeBits, kHeadMultiple = kGroup, kScaleBytesPer64 = 4;
  static constexpr bool kInRows = kRowByRow;
  static constexpr float kScaleUnit = 1;
  static constexpr int kBias = kBits == 8 ? 0 : 1 << (kBits - 1);

  static int group(int) { return kGroup; }
  static Bytes levels(Bytes codes) { return codes - uint8_t(kBias); }

  static uint16_t encode(const float* x, int, uint8_t* codes) {
    float scale = largest_of(x, kGroup) / 127;
    if constexpr (kBias) {
      // The largest value takes the lowest level, which has no opposite.
      float extreme = 0;
      for (int i = 0; i < kGroup; ++i) {
        if (__builtin_fabsf(x[i]) > __builtin_fabsf(extreme)) extreme = x[i];
      }
      scale = extreme / -kBias;
    }
    round_to_levels(x, kGroup, scale, codes);
    if constexpr (kBias) {
      for (int i = 0; i < kGroup; ++i) codes[i] = min<int>(int8_t(codes[i]), kBias - 1) + kBias;
    }
    return to_finite_half(scale);
  }
};

template <int kBits>
struct LloydMax;

template <>
struct LloydMax<4> {
  static constexpr float kReach = 2.733f;
  static constexpr int8_t kLevels[16] = {-127, -96, -75, -58, -44, -31, -18, -6,
                                         6,    18,  31,  44,  58,  75,  96,  127};
};

template <>
struct LloydMax<3> {
  static constexpr float kReach = 2.157f;
  static constexpr int8_t kLevels[16] = {-127, -78, -44, -14, 14, 44, 78, 127};
};

template <>
struct LloydMax<2> {
  static constexpr float kReach = 1.510f;
  static constexpr int8_t kLevels[16] = {-127, -38, 38, 127};
};

// A group of 64 keeps one byte of its scale, bits 7 to 14 of the half, and its codes are then
// chosen for that coarser scale.
constexpr int kCoarseGroup = 64, kCoarseShift = 7;

INLINE uint16_t coarsen(uint16_t half, int rounding) {
  return min((half + rounding) >> kCoarseShift, 0xf7) << kCoarseShift;
}

template <int kCodeBits>
struct TurboCodec {
  static constexpr int kBits = kCodeBits, kHeadMultiple = kCoarseGroup, kScaleBytesPer64 = 1;
  static constexpr bool kInRows = false;
  static constexpr float kScaleUnit = 1.f / 128;

  static int group(int head_size) { return head_size % kMaxGroup ? kCoarseGroup : kMaxGroup; }

  static Bytes levels(Bytes codes) {
    if constexpr (kBits < 8) codes = look_up(LloydMax<kBits>::kLevels, codes);
    return codes;
  }

  // The nearest levels to x / scale. Returns the sum of their squares.
  static int choose(const float* x, int count, float scale, uint8_t* codes) {
    constexpr auto& kLevels = LloydMax<kBits>::kLevels;
    int squares = 0;
    for (int at = 0; at < count; at += kLanes) {
      const Floats doubled = load<Floats>(x + at) * (2 * inverse_of(scale));
      Ints index = {};
      UNROLL for (int i = 1; i < 1 << kBits; ++i) {
        index -= doubled >= float(kLevels[i - 1] + kLevels[i]);
      }
      for (int i = 0; i < kLanes; ++i) {
        codes[at + i] = index[i];
        squares += kLevels[index[i]] * kLevels[index[i]];
      }
    }
    return squares;
  }

  static uint16_t encode(const float* x, int count, uint8_t* codes) {
    if constexpr (kBits == 8) {
      float scale = largest_of(x, count) / 127;
      uint16_t half = to_finite_half(scale / kScaleUnit);
      if (count == kCoarseGroup) {
        half = coarsen(half, (1 << kCoarseShift) - 1);
        scale = max(scale, from_half(half) * kScaleUnit);
      }
      round_to_levels(x, count, scale, codes);
      return half;
    } else {
      const float squares = dot(x, x, count);
      const float spacing = __builtin_sqrtf(squares / count) * (LloydMax<kBits>::kReach / 127);
      // The scale that gives the levels the L2 norm of x.
      const float scale = __builtin_sqrtf(squares / choose(x, count, spacing, codes));
      uint16_t half = to_finite_half(scale / kScaleUnit);
      if (count == kCoarseGroup) {
        half = coarsen(half, 1 << (kCoarseShift - 1));
        choose(x, count, spacing * inverse_of(scale) * (from_half(half) * kScaleUnit), codes);
      }
      return half;
    }
  }
};

// Reads and writes one block in an integer codec.
template <class Codec>
struct IntegerBlock {
  static constexpr int kRowPairBytes = kRowPair * Codec::kBits / 8, kLowBits = Codec::kBits & ~1;

  static size_t scales_at(int head_size) { return size_t(2 * kRowPairBytes) * head_size; }

  static Bytes read_levels(const uint8_t* pair) {
    if constexpr (Codec::kBits == 8) {
      return load<Bytes>(pair);
    } else {
      Bytes codes = load_fields<kLowBits>(pair);
      if constexpr (Codec::kBits % 2) {
        codes |= Bytes(U32x8(load_fields<1>(pair + 4 * kLowBits)) << kLowBits);
      }
      return Codec::levels(codes);
    }
  }

  static void write_code(uint8_t* block, size_t element, uint8_t code) {
    uint8_t* pair = block + element / kRowPair * kRowPairBytes;
    const int at = element % kRowPair, place = Codec::kInRows ? at : at % 8 * 4 + at / 8;
    if constexpr (Codec::kBits == 8) {
      pair[place] = code;
    } else {
      store_field<kLowBits>(pair, place, code);
      if constexpr (Codec::kBits % 2) store_field<1>(pair + 4 * kLowBits, place, code >> kLowBits);
    }
  }

  template <Side kSide>
  static void write(uint8_t* block, int head_size, int token, const float* x) {
    const int group = Codec::group(head_size);
    uint8_t *scales = block + scales_at(head_size), codes[kMaxGroup];
    for (int first = 0, at = token; first < head_size; first += group, at += kPageTokens) {
      const uint16_t half = Codec::encode(x + first, group, codes);
      if (group == kCoarseGroup) {
        scales[at] = half >> kCoarseShift;
      } else {
        store(scales + 2 * at, half);
      }
      for (int d = 0; d < group; ++d) {
        write_code(block, element_of<kSide>(head_size, token, first + d), codes[d]);
      }
    }
  }

  // out[group][64 tokens], and zero past `tokens`, where the page may hold anything.
  static void read_scales(const uint8_t* block, int head_size, int tokens, float* out) {
    const int group = Codec::group(head_size);
    const uint8_t* scales = block + scales_at(head_size);
    for (int first = 0; first < head_size; first += group, out += kPageTokens) {
      uint8_t widened[2 * kPageTokens];
      const uint8_t* halves = group == kCoarseGroup ? widened : scales;
      if (group == kCoarseGroup) {
        for (int t = 0; t < kPageTokens; t += 16) {
          store(widened + 2 * t, (widen_to_int16(scales + t) << kCoarseShift) & 0x7fff);
        }
      }
      scales += group == kCoarseGroup ? kPageTokens : 2 * kPageTokens;
      UNROLL for (int t = 0; t < kPageTokens; t += kLanes) {
        store(out + t, load_f16(halves + 2 * t) * Codec::kScaleUnit);
      }
      for (int t = tokens; t < kPageTokens; ++t) out[t] = 0;
    }
  }
};

}  // namespace pintpot::ISA
