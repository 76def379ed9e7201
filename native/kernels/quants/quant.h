// What every quantised type supplies, and the helpers that the types share.
//
// A block unpacks to int8 codes, and to a scale (and perhaps an offset) for each sub-block:
//
//   weight = scale * code + offset
//
//   static void scales(const uint8_t* block, float* scale, float* offset);
//   static void codes(const uint8_t* block, const int8_t* codebook, Emit emit);
//
// `codes` calls emit(i, Bytes) for each group i of 32 weights, in order. A type with smaller blocks
// than 256 also has `eight_scales`, for eight groups at once, and any may have `interleaved_pairs`
// as a short cut for the matvec. Each type's comment gives its bytes in order; `half` is a float16.
// The matmuls are templates over these, so a new type needs only a row in kernels/table.cpp.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

enum Codes {
  kSigned,  // from -2^bits to below 2^bits, with no offset
  kOffset,  // from 0 to below 2^bits, with an offset
};

template <int weights, int bytes, int sub_block, Codes kind, int bits, int codebook_bytes = 0>
struct Quant {
  static constexpr int kWeights = weights, kBytes = bytes, kCodeBits = bits;
  static constexpr int kSubBlock = sub_block, kScales = weights / sub_block;
  static constexpr int kCodebookBytes = codebook_bytes;
  static constexpr bool kHasOffset = kind == kOffset;
};

INLINE float half_at(const uint8_t* from) { return from_half(load<uint16_t>(from)); }

// `width` bits from bit `from` of each byte, moved to bit `to`.
INLINE Bytes bit_field(Bytes x, int from, int width, int to = 0) {
  const U16x16 moved = from > to ? U16x16(x) >> (from - to) : U16x16(x) << (to - from);
  const uint8_t mask = ((1 << width) - 1) << to;
  return Bytes(moved) & mask;
}

// Eight fields of one word, lowest first.
INLINE I32x8 fields(uint32_t word, unsigned width) {
  const U32x8 shifts = U32x8{0, 1, 2, 3, 4, 5, 6, 7} * width;
  return I32x8((splat<U32x8>(word) >> shifts) & ((1u << width) - 1));
}

INLINE Bytes with_signs(Bytes magnitudes, uint32_t negative) {
  const Bytes mask = spread_bits(negative);
  return (magnitudes ^ mask) - mask;
}

struct Levels {
  int8_t of[16];
};

constexpr Levels levels_from(auto level) {
  Levels levels = {};
  for (int i = 0; i < 16; ++i) levels.of[i] = int8_t(level(i));
  return levels;
}

constexpr uint64_t each_byte(uint8_t value) { return value * 0x0101010101010101ull; }

// 16 bytes, as the low nibbles of eight and then the high ones, twice.
INLINE Bytes nibbles_by_eights(const uint8_t* from) {
  constexpr Bytes kPicks = {0, 1, 2,  3,  4,  5,  6,  7,  0, 1, 2,  3,  4,  5,  6,  7,
                            8, 9, 10, 11, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32x8 twice = U32x8(look_up(reinterpret_cast<const int8_t*>(from), kPicks));
  return Bytes(twice >> U32x8{0, 0, 4, 4, 0, 0, 4, 4}) & 15;
}

INLINE U32x4 whole_load(const uint8_t* from) {
  U32x4 words = load<U32x4>(from);
  keep_in_register(words);  // or GCC loads the words that it needs one by one
  return words;
}

// The first word of each of four blocks. Each is read into its own place, so blends join them.
template <int kBytes>
INLINE U32x4 first_words(const uint8_t* first) {
  auto at = [&](int block) { return whole_load(first + block * (kBytes - 4)); };
  return SHUFFLE(SHUFFLE(at(0), at(1), 0, 5, 2, 3), SHUFFLE(at(2), at(3), 0, 1, 2, 7), 0, 1, 6, 7);
}

INLINE F32x8 widen_f16(U32x4 words) {
  const U32x4 padded[2] = {words, {}};
  Floats parts[(8 + kLanes - 1) / kLanes];
  UNROLL for (int i = 0; i < 8; i += kLanes) {
    parts[i / kLanes] = load_f16(reinterpret_cast<const uint8_t*>(padded) + 2 * i);
  }
  return load<F32x8>(parts);
}

template <class Q, uint8_t kBias>
constexpr Levels kBiased =
    levels_from([](int i) { return Q::kLevels[i % sizeof Q::kLevels] + kBias; });

template <class Q>
void dequantize_row(const Matrix& matrix, int row, float* out) {
  const uint8_t* block = matrix.data + row * matrix.row_bytes;
  for (int at = 0; at < matrix.columns; at += Q::kWeights, block += Q::kBytes) {
    float scale[Q::kScales], offset[Q::kScales] = {};
    int8_t codes[Q::kWeights];
    Q::scales(block, scale, offset);
    Q::codes(block, matrix.codebook, [&](int i, Bytes group) { store(codes + kGroup * i, group); });
    for (int i = 0; i < Q::kWeights; ++i) {
      out[at + i] = (scale[i / Q::kSubBlock] * codes[i] + offset[i / Q::kSubBlock]) * matrix.scale;
    }
  }
}

}  // namespace pintpot::ISA
