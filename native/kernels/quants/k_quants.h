// The K types and IQ4_XS: 256 weights in a block, with small integer scales under a float16 one.
#pragma once

#include <utility>

#include "kernels/quants/block32.h"

namespace pintpot::ISA {

// 16 of (scale nibble, minimum nibble) | 64 two-bit planes | half scale | half minimum
struct Q2_K : Quant<256, 84, 16, kOffset, 2>, Planar<Q2_K, 16, 2> {
  static void scales(const uint8_t* block, float* scale, float* offset) {
    UNROLL for (int i = 0; i < 16; i += 8) {
      const uint64_t packed = load<uint64_t>(block + i);
      store(scale + i, widen(packed & each_byte(15)) * splat_f16(block + 80));
      store(offset + i, widen(packed >> 4 & each_byte(15)) * -splat_f16(block + 82));
    }
  }

  static INLINE auto column_scales(const Columns& rows) {
    const Words halves = rows.words(68)[3];
    return [packed = rows.words(0), unit = low_halves(halves), less = -low_halves(halves >> 16)](
               int i, Floats& scale, Floats& offset) INLINED {
      scale = as_floats(field(packed[i / 4], i % 4 * 8, 4)) * unit;
      offset = as_floats(field(packed[i / 4], i % 4 * 8 + 4, 4)) * less;
    };
  }

  static INLINE auto group(auto read, int i) { return plane_bits(read, 0, i, 2); }
};

// 32 third-bit plane | 64 two-bit planes | 8 scale nibbles | 4 top pairs of scale bits | half scale
// Codes are less 4, scales less 32.
struct Q3_K : Quant<256, 110, 16, kOffset, 3>, Planar<Q3_K, 0, 3> {
  static constexpr float kZeroPoint = 4;

  static void scales(const uint8_t* block, float* scale, float* offset) {
    const uint64_t low = load<uint64_t>(block + 96), pairs = load<uint32_t>(block + 104);
    const uint64_t high = pairs | (pairs >> 2) << 32;
    UNROLL for (int h = 0; h < 2; ++h) {
      const uint64_t six = (low >> 4 * h & each_byte(15)) | (high >> 4 * h & each_byte(3)) << 4;
      const F32x8 value = (widen(six) - 32) * splat_f16(block + 108);
      store(scale + 8 * h, value);
      store(offset + 8 * h, value * -kZeroPoint);
    }
  }

  // Sub-block i's integer scale, from the words at byte 92.
  static INLINE Ints small_scale(const std::array<Words, 4>& packed, int i) {
    const Words four =
        bit_field(packed[1 + i / 4 % 2], i / 8 * 4, 4) | bit_field(packed[3], i / 4 * 2, 2, 4);
    return field(four, i % 4 * 8, 8) - 32;
  }
  static INLINE Floats unit_of(const Columns& rows) { return low_halves(rows.words(94)[3] >> 16); }

  static INLINE auto column_scales(const Columns& rows) {
    return [packed = rows.words(92), unit = unit_of(rows)](int i, Floats& scale, Floats&)
               INLINED { scale = as_floats(small_scale(packed, i)) * unit; };
  }

  // A code times its integer scale, negated, still fits a byte. That halves the sums to be scaled.
  struct Folded : Quant<256, 110, 32, kOffset, 8> {
    static constexpr float kZeroPoint = 128;
    static constexpr bool kHasColumns = true;

    static INLINE void columns(const Columns& rows, int, auto emit) {
      using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));
      const auto packed = rows.words(92);
      const Floats unit = -unit_of(rows);
      column_codes(rows, [&](int i, ColumnGroup& group) INLINED {
        UNROLL for (int half = 0; half < 2; ++half) {
          const Words small = Words(small_scale(packed, 2 * i + half));
          const Pairs factor = Pairs(small << 16 | (small & 0xffff)),
                      start = factor * 0x0404 + 0x8080;
          UNROLL for (int word = 4 * half; word < 4 * half + 4; ++word) {
            group.codes[word] = Words(start - Pairs(group.codes[word]) * factor);
          }
        }
        group.scales[0] = unit;
        emit(i, group);
      });
    }
  };
  using AsBytes = Folded;

  static INLINE auto group(auto read, int i) {
    return plane_bits(read, 1, i, 2) | plane_bits(read, 0, i, 1, 2);
  }

  // Four groups: 0 and 2 as the low and high nibbles of the first, 1 and 3 of the second.
  static INLINE std::pair<Bytes, Bytes> nibbles(const uint8_t* block, int half) {
    static constexpr Levels kEven = levels_from([](int i) { return (i & 1) << 2 | (i & 4) << 4; });
    static constexpr Levels kOdd = levels_from([](int i) { return (i & 2) << 1 | (i & 8) << 3; });
    const Bytes thirds = bit_field(load<Bytes>(block), 4 * half, 4);
    const Bytes twos = load<Bytes>(block + 32 + 32 * half);
    return {(twos & 0x33) | look_up(kEven.of, thirds),
            (Bytes(U16x16(twos) >> 2) & 0x33) | look_up(kOdd.of, thirds)};
  }

  static constexpr bool kHasInterleavedPairs = true;
  template <int>
  static INLINE void interleaved_pairs(const uint8_t* block, const int8_t*, auto emit) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto [even, odd] = nibbles(block, half);
      const Bytes first = interleave(even, odd, false), second = interleave(even, odd, true);
      UNROLL for (int i = 0; i < 4; i += 2) {
        emit(4 * half + i, bit_field(first, 2 * i, 4), bit_field(second, 2 * i, 4));
      }
    }
  }
};

// half scale | half minimum | 12 bytes of six-bit numbers: scales 0-3, minimums 0-3, then the low
// nibbles of scales and minimums 4-7, whose top bits ride on the first eight bytes.
template <int bytes, int bits>
struct WithMinimums : Quant<256, bytes, 32, kOffset, bits> {
  static void scales(const uint8_t* block, float* scale, float* offset) {
    const uint32_t nibbles = load<uint32_t>(block + 12);
    auto eight = [](uint32_t first, uint32_t rest) {
      const uint64_t second = (rest & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
      return widen((first & 0x3f3f3f3f) | second << 32);
    };
    store(scale, eight(load<uint32_t>(block + 4), nibbles) * splat_f16(block));
    store(offset, eight(load<uint32_t>(block + 8), nibbles >> 4) * -splat_f16(block + 2));
  }

  static INLINE auto column_scales(const Columns& rows) {
    const auto packed = rows.words(0);
    return [packed, unit = low_halves(packed[0]), less = -low_halves(packed[0] >> 16)](
               int i, Floats& scale, Floats& offset) INLINED {
      auto six = [&](int which) INLINED {
        const Words first = packed[1 + which];
        if (i < 4) return as_floats(field(first, 8 * i, 6));
        return as_floats(
            field(bit_field(packed[3], 4 * which, 4) | bit_field(first, 6, 2, 4), i % 4 * 8, 8));
      };
      scale = six(0) * unit;
      offset = six(1) * less;
    };
  }
};

// 16 as above | 128 four-bit planes
struct Q4_K : WithMinimums<144, 4>, Planar<Q4_K, 16, 4> {
  static INLINE auto group(auto read, int i) { return plane_bits(read, 0, i, 4); }
};

// 16 as above | 32 fifth-bit plane | 128 four-bit planes
struct Q5_K : WithMinimums<176, 5>, Planar<Q5_K, 16, 5> {
  static INLINE auto group(auto read, int i) {
    return plane_bits(read, 1, i, 4) | plane_bits(read, 0, i, 1, 4);
  }
};

// 128 nibbles: of each 64 bytes, the low ones are two groups and the high ones the next two |
// 64 planes of the top two bits | 16 int8 scales | half scale. Codes are less 32.
struct Q6_K : Quant<256, 210, 16, kOffset, 6>, Planar<Q6_K, 0, 6> {
  static constexpr float kZeroPoint = 32;

  static void scales(const uint8_t* block, float* scale, float* offset) {
    UNROLL for (int i = 0; i < 16; i += 8) {
      const F32x8 value = widen(load<uint64_t>(block + 192 + i)) * splat_f16(block + 208);
      store(scale + i, value);
      store(offset + i, value * -kZeroPoint);
    }
  }

  static INLINE auto column_scales(const Columns& rows) {
    return [packed = rows.words(192), unit = low_halves(rows.words(194)[3] >> 16)](
               int i, Floats& scale, Floats&)
               INLINED { scale = as_floats(Ints(packed[i / 4] << (24 - i % 4 * 8)) >> 24) * unit; };
  }

  static INLINE auto group(auto read, int i) {
    return bit_field(read(i / 4 * 2 + i % 2), (i & 2) * 2, 4) | plane_bits(read, 4, i, 2, 4);
  }
};

// half scale | 2 top pairs of scale bits | 4 scale nibbles; less 32 | 8 groups as in IQ4_NL
struct IQ4_XS : Quant<256, 136, 32, kSigned, 7> {
  static void scales(const uint8_t* block, float* scale, float*) {
    const I32x8 high = fields(load<uint16_t>(block + 2), 2);
    const I32x8 six = fields(load<uint32_t>(block + 4), 4) | high << 4;
    store(scale, to_floats(six - 32) * splat_f16(block));
  }

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      emit(i, look_up(IQ4_NL::kLevels, load_nibbles(block + 8 + 16 * i)));
    }
  }

  static constexpr bool kHasColumns = true;
  static INLINE void columns(const Columns& rows, int, auto emit) {
    const auto head = rows.words(0);
    const Floats unit = low_halves(head[0]);
    UNROLL for (int i = 0; i < 8; ++i) {
      ColumnGroup group;
      look_up_nibbles(IQ4_NL::kLevels, rows.words(8 + 16 * i), group.codes);
      const Ints six = field(head[1], 4 * i, 4) | Ints(head[0] >> (12 + 2 * i) & 48);
      group.scales[0] = fma(as_floats(six), unit, unit * -32);
      emit(i, group);
    }
  }

  static constexpr bool kHasInterleavedPairs = true;
  template <int kBias>
  static INLINE void interleaved_pairs(const uint8_t* block, const int8_t*, auto emit) {
    static constexpr Levels kBiased = levels_from([](int i) { return IQ4_NL::kLevels[i] + kBias; });
    UNROLL for (int i = 0; i < 8; i += 2) {
      const Bytes even = look_up(kBiased.of, load_nibbles(block + 8 + 16 * i));
      const Bytes odd = look_up(kBiased.of, load_nibbles(block + 24 + 16 * i));
      emit(i, interleave(even, odd, false), interleave(even, odd, true));
    }
  }
};

}  // namespace pintpot::ISA
