// NVFP4: 64 weights in a block, with a scale for each 16.
#pragma once

#include "kernels/quants/quant.h"

namespace pintpot::ISA {

// 4 scales, each an unsigned E4M3 float | 4 times 8 bytes of E2M1 floats, doubled to be whole
struct NVFP4 : Quant<64, 36, 16, kSigned, 4> {
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr bool kHasInterleavedPairs = true;

  // Eight of the 16. In a float16 the same bits are 256 times less, and the codes are doubled.
  static INLINE F32x8 widen_scales(U32x4 words, bool later) {
    using U8x16 = uint8_t __attribute__((vector_size(16)));
    using U16x8 = uint16_t __attribute__((vector_size(16)));
    U8x16 s = U8x16(words) & 127;
    s &= U8x16(s != 127);  // NaN counts as 0
    const U8x16 wide =
        later ? SHUFFLE(s, U8x16{}, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
              : SHUFFLE(s, U8x16{}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    return widen_f16(U32x4(U16x8(wide) << 7)) * 128;
  }
  static void scales(const uint8_t* block, float* scale, float*) {
    const F32x8 padded = widen_scales(load<U32x4>(block), false);
    std::memcpy(scale, &padded, kScales * sizeof(float));
  }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    const U32x4 words = first_words<kBytes>(first);
    UNROLL for (int i = 0; i < 2; ++i) store(scale + 8 * i, widen_scales(words, i));
  }

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    UNROLL for (int i = 0; i < 2; ++i)
        emit(i, look_up(kLevels, nibbles_by_eights(block + 4 + 16 * i)));
  }

  // The bytes are interleaved before their nibbles are split, which halves that work.
  template <uint8_t kBias>
  static INLINE void interleaved_pairs(const uint8_t* first, const int8_t*, auto emit) {
    UNROLL for (int b = 0; b < 4; ++b) {
      const U32x8 words = load<U32x8>(first + b * kBytes + 4);
      const Bytes both = Bytes(SHUFFLE(words, words, 0, 4, 1, 5, 2, 6, 3, 7));
      const int8_t* levels = kBiased<NVFP4, kBias>.of;
      emit(2 * b, look_up(levels, bit_field(both, 0, 4)), look_up(levels, bit_field(both, 4, 4)));
    }
  }
};

}  // namespace pintpot::ISA
