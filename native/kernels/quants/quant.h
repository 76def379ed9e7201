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
// than 256 also has `eight_scales`, for eight groups at once. The matmuls are templates over these,
// so a new type needs only a row in kernels/table.cpp. It may add short cuts: `interleaved_pairs`
// for the row-by-row matvec, and `columns`, which emits a ColumnGroup for each group.
//
// Each type's comment gives its bytes in order; `half` is a float16.
#pragma once

#include "kernels/quants/columns.h"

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
  static constexpr float kZeroPoint = 0;  // if a type sets it: offset = -kZeroPoint * scale
};

INLINE float half_at(const uint8_t* from) { return from_half(load<uint16_t>(from)); }

// `width` bits from bit `from` of each byte, moved to bit `to`.
INLINE Bytes bit_field(Bytes x, int from, int width, int to = 0) {
  const U16x16 moved = from > to ? U16x16(x) >> (from - to) : U16x16(x) << (to - from);
  const uint8_t mask = ((1 << width) - 1) << to;
  return Bytes(moved) & mask;
}

INLINE Words bit_field(Words x, int from, int width, int to = 0) {
  return (from > to ? x >> (from - to) : x << (to - from)) &
         (((1 << width) - 1) << to) * 0x01010101u;
}

// For a type whose codes lie in planes: runs of 32 bytes that hold the same bits of several groups.
// Q::group(read, i) makes group i from them, where read(p) is plane p. It treats each byte alone,
// so it serves as well for one word of many rows, which saves transposing the unpacked codes.
template <class Q, int kFirstByte, int kPlanes>
struct Planar {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    auto read = [&](int plane) INLINED {
      Bytes bytes = load<Bytes>(block + kFirstByte + 32 * plane);
      keep_in_register(bytes);  // or GCC loads it again for each group
      return bytes;
    };
    UNROLL for (int i = 0; i < 8; ++i) emit(i, Q::group(read, i));
  }

  // Calls emit(i, group i), of which only the codes are set.
  static INLINE void column_codes(const Columns& rows, auto emit) {
    Words planes[kPlanes][kGroupWords];
    unsigned ready = 0;  // known when this is compiled
    UNROLL for (int i = 0; i < 8; ++i) {
      unsigned needed = 0;
      Q::group([&](int plane) INLINED { return needed |= 1 << plane, Words{}; }, i);
      UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        if ((needed & ~ready) >> plane & 1) rows.read_group(kFirstByte + 32 * plane, planes[plane]);
      }
      ready |= needed;
      ColumnGroup group;
      UNROLL for (int word = 0; word < kGroupWords; ++word) {
        group.codes[word] = Q::group([&](int plane) INLINED { return planes[plane][word]; }, i);
      }
      emit(i, group);
    }
  }

  // Q::column_scales(rows) gives a function that sets the scale and offset of one sub-block.
  static constexpr bool kHasColumns = true;
  static INLINE void columns(const Columns& rows, int, auto emit) {
    constexpr int kEach = kGroup / Q::kSubBlock;
    const auto scales = Q::column_scales(rows);
    column_codes(rows, [&](int i, ColumnGroup& group) INLINED {
      UNROLL for (int half = 0; half < kEach; ++half) {
        scales(kEach * i + half, group.scales[half], group.offsets[half]);
        if (Q::kZeroPoint != 0) group.offsets[half] = group.scales[half] * -Q::kZeroPoint;
      }
      emit(i, group);
    });
  }
};

// The bits of group i, where each byte of the planes from `first` on has `width` bits of a group.
INLINE auto plane_bits(auto read, int first, int i, int width, int to = 0) {
  const int per_byte = 8 / width;
  return bit_field(read(first + i / per_byte), i % per_byte * width, width, to);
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
    for (int i = 0; i < Q::kWeights; i += 8) {
      const F32x8 levels = widen(load<uint64_t>(codes + i));
      store(out + at + i,
            (scale[i / Q::kSubBlock] * levels + offset[i / Q::kSubBlock]) * matrix.scale);
    }
  }
}

}  // namespace pintpot::ISA
