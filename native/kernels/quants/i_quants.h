// IQ1 to IQ3: 256 weights in a block, as indices into a codebook with four or eight weights in an
// entry. The codebooks come from the gguf package. A small scale s stands for 2s + 1.
#pragma once

#include "kernels/quants/quant.h"

namespace pintpot::ISA {

INLINE F32x8 odd(I32x8 small) { return to_floats(2 * small + 1); }

// Each byte holds seven signs. The eighth makes their number even.
template <class T>
INLINE T with_parity(T sevens) {
  T parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return sevens | (parity & 0x01010101) << 7;
}

// A sign word is four times seven signs, then a four-bit scale.
template <class T>
INLINE T unpack_signs(T word) {
  return with_parity((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) |
                     (word << 3 & 0x7f000000));
}

// half scale | 64 low index bytes | 8 ninth bits | 32 signs | 4 scale nibbles
//
// Its weights are the odd numbers from -15 to 15: twice a four-bit code, less 15, so that negating
// one flips the code's bits. Its codebook is packed with entry i in the low nibbles and entry i +
// 256 in the high ones. The stored bytes then index it as they are, which saves a sixth.
struct IQ3_S : Quant<256, 110, 32, kOffset, 4, 256 * 4> {
  static constexpr float kZeroPoint = 7.5;

  static void scales(const uint8_t* block, float* scale, float* offset) {
    scales_from(block, block + 106, scale, offset);
  }
  static void scales_from(const uint8_t* half, const uint8_t* nibbles, float* scale,
                          float* offset) {
    const F32x8 step = odd(fields(load<uint32_t>(nibbles), 4)) * splat_f16(half);
    store(scale, step * 2);
    store(offset, step * -15);
  }

  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      // A word that has the ninth bits as its second byte, so that each can shift down to bit 2.
      const U32x8 ninths = splat<U32x8>(load<uint32_t>(block + 65 + i));
      const U32x8 nibble = (ninths >> U32x8{6, 7, 8, 9, 10, 11, 12, 13}) & 4;
      const Bytes positive = Bytes(U32x8(gather4(codebook, block + 2 + 8 * i)) >> nibble);
      emit(i, (positive ^ spread_bits(load<uint32_t>(block + 74 + 4 * i))) & 15);
    }
  }

  static constexpr bool kHasInterleavedPairs = true;
  template <int>
  static INLINE void interleaved_pairs(const uint8_t* block, const int8_t* codebook, auto emit) {
    // Of the first interleaved vector: each entry's number in its pair of groups.
    const U32x8 order = {0, 8, 1, 9, 4, 12, 5, 13};
    const U32x8 sign_bits = splat<U32x8>(0x08040201u) << order % 2 * 4;
    UNROLL for (int i = 0; i < 8; i += 2) {
      const U32x8 ninths = splat<U32x8>(load<uint32_t>(block + 65 + i));
      const int8_t* signs = reinterpret_cast<const int8_t*>(block + 74 + 16 * (i / 4));
      auto vector = [&](uint32_t later) INLINED {
        const U32x8 entries = order + 2 * later, nibble = (ninths >> (entries + 6)) & 4;
        const U32x8 positive =
            U32x8(gather4_interleaved(codebook, block + 2 + 8 * i, later)) >> nibble;
        const Bytes bits = look_up(signs, Bytes((entries / 2 + i % 4 * 4) * 0x01010101));
        return (Bytes(positive) ^ Bytes((bits & Bytes(sign_bits)) == Bytes(sign_bits))) & 15;
      };
      emit(i, vector(0), vector(1));
    }
  }
};

// IQ3_S repacked in RAM: half scale | 4 scale nibbles | 128 four-bit planes
struct IQ3_S_NIBBLES : Quant<256, 134, 32, kOffset, 4>, Planar<IQ3_S_NIBBLES, 6, 4> {
  static constexpr float kZeroPoint = IQ3_S::kZeroPoint;

  static void scales(const uint8_t* block, float* scale, float* offset) {
    IQ3_S::scales_from(block, block + 2, scale, offset);
  }

  static INLINE auto column_scales(const Columns& rows) {
    const auto head = rows.words(0);
    return [nibbles = head[0] >> 16 | head[1] << 16, unit = low_halves(head[0])](
               int i, Floats& scale, Floats&)
               INLINED { scale = fma(as_floats(field(nibbles, 4 * i, 4)), unit * 4, unit * 2); };
  }

  static INLINE auto group(auto read, int i) { return plane_bits(read, 0, i, 4); }
};

inline void repack_iq3_s(const uint8_t* from, const int8_t* codebook, size_t blocks, uint8_t* to) {
  for (; blocks > 0; --blocks, from += IQ3_S::kBytes, to += IQ3_S_NIBBLES::kBytes) {
    std::memcpy(to, from, 2);
    std::memcpy(to + 2, from + 106, 4);
    Bytes even;
    IQ3_S::codes(from, codebook, [&](int i, Bytes codes) INLINED {
      if (i % 2) store(to + 6 + 32 * (i / 2), even | Bytes(U16x16(codes) << 4));
      even = codes;
    });
  }
}

// half scale, over 4 | 64 indices | 8 sign words
struct IQ3_XXS : Quant<256, 98, 32, kSigned, 6, 256 * 4> {
  static void scales(const uint8_t* block, float* scale, float*) {
    store(scale, odd(I32x8(load<U32x8>(block + 66) >> 28)) * (splat_f16(block) / 4));
  }

  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    alignas(32) uint32_t signs[8];
    store(signs, unpack_signs(load<U32x8>(block + 66)));
    keep_in_memory(signs);
    UNROLL for (int i = 0; i < 8; ++i) {
      emit(i, with_signs(gather4(codebook, block + 2 + 8 * i), signs[i]));
    }
  }
};

// half scale, over 8 | ... | 8 scale nibbles
template <int bytes, int entries>
struct Iq2Scales : Quant<256, bytes, 16, kSigned, 6, entries * 8> {
  static void scales(const uint8_t* block, float* scale, float*) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const I32x8 small = fields(load<uint32_t>(block + bytes - 8 + 4 * h), 4);
      store(scale + 8 * h, odd(small) * (splat_f16(block) / 8));
    }
  }
};

// ... is 32 low index bytes | 32 signs | 8 top pairs of index bits
struct IQ2_S : Iq2Scales<82, 1024> {
  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      uint16_t index[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        index[j] = block[2 + 4 * i + j] | (block[66 + i] << (8 - 2 * j) & 0x300);
      }
      emit(i, with_signs(gather8(codebook, index), load<uint32_t>(block + 34 + 4 * i)));
    }
  }
};

// ... is 32 uint16, each a nine-bit index under seven signs
struct IQ2_XS : Iq2Scales<74, 512> {
  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      uint16_t index[4];
      uint32_t sevens = 0;
      UNROLL for (int j = 0; j < 4; ++j) {
        const uint16_t entry = load<uint16_t>(block + 2 + 8 * i + 2 * j);
        index[j] = entry & 511;
        sevens |= uint32_t(entry >> 9) << 8 * j;
      }
      emit(i, with_signs(gather8(codebook, index), with_parity(sevens)));
    }
  }
};

// half scale, over 8 | 8 of (4 indices, sign word)
struct IQ2_XXS : Quant<256, 66, 32, kSigned, 6, 256 * 8> {
  static void scales(const uint8_t* block, float* scale, float*) {
    I32x8 small = {};
    UNROLL for (int i = 0; i < 8; ++i) small[i] = block[9 + 8 * i] >> 4;
    store(scale, odd(small) * (splat_f16(block) / 8));
  }

  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const uint8_t* group = block + 2 + 8 * i;
      const uint16_t index[4] = {group[0], group[1], group[2], group[3]};
      emit(i, with_signs(gather8(codebook, index), unpack_signs(load<uint32_t>(group + 4))));
    }
  }
};

// An IQ1 weight is -1, 0 or 1, plus or minus a delta of 1/8. Codes count in eighths.
INLINE Bytes add_delta(Bytes entries, uint32_t down) {
  return (entries << 3) + (spread_bits(down) | 1);
}

// half scale | 32 low index bytes | 8 uint16: four top triples of index bits, scale (3), down (1)
struct IQ1_S : Quant<256, 50, 32, kSigned, 4, 2048 * 8> {
  static void scales(const uint8_t* block, float* scale, float*) {
    I32x8 small = {};
    UNROLL for (int i = 0; i < 8; ++i) small[i] = block[35 + 2 * i] >> 4 & 7;
    store(scale, odd(small) * (splat_f16(block) / 8));
  }

  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const uint32_t high = load<uint16_t>(block + 34 + 2 * i);
      uint16_t index[4];
      UNROLL for (int j = 0; j < 4; ++j) index[j] = block[2 + 4 * i + j] | (high >> 3 * j & 7) << 8;
      emit(i, add_delta(gather8(codebook, index), -(high >> 15)));
    }
  }
};

// 32 low index bytes | 16 of nibbles: top index bits (3), down (1) |
// 4 uint16: four three-bit scales under a nibble of the half scale
struct IQ1_M : Quant<256, 56, 16, kSigned, 4, 2048 * 8> {
  static void scales(const uint8_t* block, float* scale, float*) {
    uint32_t word[4], half = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      word[i] = load<uint16_t>(block + 48 + 2 * i);
      half |= word[i] >> 12 << 4 * i;
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      const I32x8 small = fields((word[2 * h] & 0xfff) | word[2 * h + 1] << 12, 3);
      store(scale + 8 * h, odd(small) * (from_half(half) / 8));
    }
  }

  static INLINE void codes(const uint8_t* block, const int8_t* codebook, auto emit) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const uint32_t high = load<uint16_t>(block + 32 + 2 * i);
      uint16_t index[4];
      uint32_t down = 0;
      UNROLL for (int j = 0; j < 4; ++j) {
        index[j] = block[4 * i + j] | (high >> 4 * j & 7) << 8;
        down |= (high >> (4 * j + 3) & 1) * 0xff << 8 * j;
      }
      emit(i, add_delta(gather8(codebook, index), down));
    }
  }
};

}  // namespace pintpot::ISA
