// The types with 32 weights in a block, and Q2_0. Sixteen bytes of nibbles hold weights 0-15 in
// their low halves and weights 16-31 in their high ones.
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

// Small codes around a zero point. Kept unsigned, they take AVX2's int8 GEMM.
template <class Q, int weights, int bytes, int bits, int zero_point>
struct Centred : Quant<weights, bytes, 32, kOffset, bits> {
  static constexpr float kZeroPoint = zero_point;

  static INLINE float scale_of(const uint8_t* block) { return half_at(block); }
  static INLINE F32x8 eight_of(const uint8_t* first) { return gather_f16(first, bytes); }

  static void scales(const uint8_t* block, float* scale, float* offset) {
    for (int i = 0; i < weights / kGroup; ++i) {
      scale[i] = Q::scale_of(block);
      offset[i] = scale[i] * -kZeroPoint;
    }
  }
  static INLINE void eight_scales(const uint8_t* first, float* scale, float* offset) {
    const F32x8 eight = Q::eight_of(first);
    store(scale, eight);
    store(offset, eight * -kZeroPoint);
  }
};

// `columns`, for such a type whose block ends with its 16 bytes of nibbles.
template <class Q>
INLINE void nibble_columns(const Columns& rows, int groups, auto emit) {
  UNROLL for (int i = 0; i < 8; ++i) {
    if (i == groups) break;
    ColumnGroup group;
    const auto packed = rows.words((i + 1) * Q::kBytes - 16);
    UNROLL for (int word = 0; word < kGroupWords; ++word) {
      group.codes[word] = Q::code_of(bit_field(packed[word % 4], word / 4 * 4, 4));
    }
    group.scales[0] = Q::scales_of(rows.words(i * Q::kBytes)[0]);
    group.offsets[0] = group.scales[0] * -Q::kZeroPoint;
    emit(i, group);
  }
}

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
struct Q4_0 : Centred<Q4_0, 32, 18, 4, 8> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_nibbles(block + 2));
  }

  static constexpr bool kHasColumns = true;
  static INLINE Words code_of(Words nibbles) { return nibbles; }
  static INLINE Floats scales_of(Words firsts) { return low_halves(firsts); }
  static INLINE void columns(const Columns& rows, int groups, auto emit) {
    nibble_columns<Q4_0>(rows, groups, emit);
  }
};

// half scale | half offset | 16 nibbles
struct Q4_1 : ScaledAndOffset<20, 4> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_nibbles(block + 4));
  }
};

// half scale | 4 fifth bits | 16 nibbles; less 16
struct Q5_0 : Centred<Q5_0, 32, 22, 5, 16> {
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, load_five_bits(block + 2));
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
struct MXFP4 : Centred<MXFP4, 32, 17, 5, 12> {
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  // The bits of the scale, from a word whose low byte is the exponent. Subnormal scales are 0.
  template <class Int>
  static INLINE Int scale_bits(Int first) {
    return max<Int>((first & 255) - 1, Int{}) << 23;
  }
  static INLINE float scale_of(const uint8_t* block) {
    const int32_t bits = scale_bits<int32_t>(block[0]);
    return load<float>(&bits);
  }
  static INLINE F32x8 eight_of(const uint8_t* first) {
    // Two blocks' exponents are 17 bytes apart, so read i has them in words i and 4 + i.
    auto read = [&](int i) { return load<U32x8>(first + i * (2 * kBytes - 4)); };
    U32x8 low = SHUFFLE(read(0), read(1), 0, 9, 2, 3, 4, 13, 6, 7);
    U32x8 high = SHUFFLE(read(2), read(3), 0, 1, 2, 11, 4, 5, 6, 15);
    keep_in_register(low), keep_in_register(high);  // or GCC finds slower shuffles than blends
    U32x8 all = SHUFFLE(low, high, 0, 1, 10, 11, 4, 5, 14, 15) >> U32x8{0, 0, 0, 0, 8, 8, 8, 8};
    return F32x8(scale_bits(I32x8(SHUFFLE(all, all, 0, 4, 1, 5, 2, 6, 3, 7))));
  }

  static INLINE auto code_of(auto nibbles) { return look_up(kBiased<MXFP4, 12>.of, nibbles); }
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, code_of(load_nibbles(block + 1)));
  }

  static constexpr bool kHasColumns = true;
  static INLINE Floats scales_of(Words firsts) { return Floats(scale_bits(Ints(firsts))); }
  static INLINE void columns(const Columns& rows, int groups, auto emit) {
    nibble_columns<MXFP4>(rows, groups, emit);
  }
};

// half scale | 64 codes of two bits, lowest first; less 1
struct Q2_0 : Centred<Q2_0, 64, 18, 2, 1> {
  static INLINE F32x8 eight_of(const uint8_t* first) {
    const U32x4 halves = first_words<kBytes>(first) & 0xffff;
    return widen_f16(halves | halves << 16);
  }

  // Each word gets four copies of a byte, of which copy n keeps its n-th code.
  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    UNROLL for (unsigned i = 0; i < 2; ++i) {
      const Bytes picks = Bytes((U32x8{0, 1, 2, 3, 4, 5, 6, 7} + 8 * i) * 0x01010101u);
      U32x8 words = U32x8(look_up(reinterpret_cast<const int8_t*>(block + 2), picks)) & 0xc0300c03u;
      words |= words >> 4;
      emit(i, Bytes((words | words >> 2) & 0x03030303u));
    }
  }
};

}  // namespace pintpot::ISA
