// The types with 32 weights in a block. Sixteen bytes of nibbles hold weights 0-15 in their low
// halves and weights 16-31 in their high ones.
#pragma once

#include "kernels/quants/quant.h"

namespace pintpot::ISA {

INLINE void look_up_nibbles(const int8_t* levels, const std::array<Words, 4>& packed,
                            Words (&codes)[kGroupWords]) {
  UNROLL for (int word = 0; word < kGroupWords; ++word) {
    codes[word] = look_up(levels, bit_field(packed[word % 4], word / 4 * 4, 4));
  }
}

template <int bytes, int bits>
struct Scaled : Quant<32, bytes, 32, kSigned, bits> {
  static void scales(const uint8_t* block, float* scale, float*) { *scale = half_at(block); }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    store(scale, gather_f16(first, bytes));
  }
};

template <int bytes, int bits>
struct ScaledAndOffset : Quant<32, bytes, 32, kOffset, bits> {
  static void scales(const uint8_t* block, float* scale, float* offset) {
    *scale = half_at(block);
    *offset = half_at(block + 2);
  }
  static void eight_scales(const uint8_t* first, float* scale, float* offset) {
    store(scale, gather_f16(first, bytes));
    store(offset, gather_f16(first + 2, bytes));
  }
};

INLINE Bytes load_five_bits(const uint8_t* from) {
  return load_nibbles(from + 4) | (spread_bits(load<uint32_t>(from)) & 16);
}

// half scale | 32 int8
struct Q8_0 : Scaled<34, 7> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load<Bytes>(block + 2));
  }

  static constexpr bool kHasColumns = true;
  static INLINE void columns(const Columns& rows, int groups, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i == groups) break;
      ColumnGroup group;
      rows.read_group(i * kBytes + 2, group.codes);
      group.scales[0] = low_halves(rows.words(i * kBytes)[0]);
      emit(i, group);
    }
  }
};

// half scale | 16 nibbles, less 8
struct Q4_0 : Scaled<18, 3> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_nibbles(block + 2) - 8);
  }

  static constexpr bool kHasColumns = true;
  static INLINE void columns(const Columns& rows, int groups, auto emit) {
    static constexpr Levels kLevels = levels_from([](int i) { return i - 8; });
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i == groups) break;
      ColumnGroup group;
      look_up_nibbles(kLevels.of, rows.words(i * kBytes + 2), group.codes);
      group.scales[0] = low_halves(rows.words(i * kBytes)[0]);
      emit(i, group);
    }
  }
};

// half scale | half offset | 16 nibbles
struct Q4_1 : ScaledAndOffset<20, 4> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_nibbles(block + 4));
  }
};

// half scale | 4 fifth bits | 16 nibbles; less 16
struct Q5_0 : Scaled<22, 4> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_five_bits(block + 2) - 16);
  }
};

// half scale | half offset | 4 fifth bits | 16 nibbles
struct Q5_1 : ScaledAndOffset<24, 5> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_five_bits(block + 4));
  }
};

// half scale | 16 nibbles, each one of the levels
struct IQ4_NL : Scaled<18, 7> {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, look_up(kLevels, load_nibbles(block + 2)));
  }
};

// 1 exponent | 16 nibbles, each an E2M1 float. Doubling makes those whole; the scale halves them.
struct MXFP4 : Quant<32, 17, 32, kSigned, 4> {
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static void scales(const uint8_t* block, float* scale, float*) {
    store<uint32_t>(scale, uint32_t(max(block[0] - 1, 0)) << 23);  // subnormal scales are 0
  }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    UNROLL for (int i = 0; i < 8; ++i) scales(first + i * kBytes, scale + i, nullptr);
  }

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, look_up(kLevels, load_nibbles(block + 1)));
  }
};

}  // namespace pintpot::ISA
