// NVFP4 and TurboQuant's types: a scale for each 16 weights, whose indices pick from a few levels.
//
// Eight bytes hold 16 indices, and a group's codes are the low nibbles of eight bytes and then the
// high ones, twice. Two groups' bytes, woven word by word, thus give the matvec its two vectors
// with a mask and a look-up each. TurboQuant's bytes hold neighbours, so its codes come evens
// first; `rotate` leaves the activations in that order too.
#pragma once

#include <array>

#include "kernels/quants.h"

namespace pintpot::ISA {

// Words of four bytes from each in turn.
INLINE Bytes woven_words(const uint8_t* a, const uint8_t* b) {
  const U32x8 both =
      __builtin_shufflevector(load<U32x4>(a), load<U32x4>(b), 0, 1, 2, 3, 4, 5, 6, 7);
  return Bytes(__builtin_shufflevector(both, both, 0, 4, 1, 5, 2, 6, 3, 7));
}

// Q has kLevels, and `indices(a, b)`: two groups' bytes, woven, with `kWidth` bits to an index.
template <class Q, int kWidth>
struct Levelled {
  static constexpr bool kWeavesItself = true;
  template <uint8_t kBias>
  static constexpr auto kBiased = [] {
    std::array<int8_t, 16> levels = {};
    for (int i = 0; i < 1 << kWidth; ++i) levels[i] = int8_t(Q::kLevels[i] + kBias);
    return levels;
  }();

  template <uint8_t kBias>
  static INLINE Bytes levels(Bytes indices, bool high) {
    return look_up(kBiased<kBias>.data(), bit_field(indices, high ? kWidth : 0, kWidth));
  }

  // As `Chunked::pairs`, for 256 weights.
  template <uint8_t kBias>
  static INLINE void woven_pairs(const uint8_t* first, const int8_t*, auto emit) {
    UNROLL for (int i = 0; i < 8; i += 2) {
      const Bytes both = Q::indices(first + Q::group_at(i), first + Q::group_at(i + 1));
      emit(i, levels<kBias>(both, false), levels<kBias>(both, true));
    }
  }

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    UNROLL for (int i = 0; i < Q::kWeights / kGroup; ++i) {
      emit(i, look_up(kBiased<0>.data(), Q::group_indices(block + Q::group_at(i))));
    }
  }
};

// 16 bytes, as the low nibbles of eight and then the high ones, twice.
INLINE Bytes nibbles_by_eights(const uint8_t* from) {
  constexpr Bytes kPicks = {0, 1, 2,  3,  4,  5,  6,  7,  0, 1, 2,  3,  4,  5,  6,  7,
                            8, 9, 10, 11, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32x8 twice = U32x8(look_up(reinterpret_cast<const int8_t*>(from), kPicks));
  return Bytes(twice >> U32x8{0, 0, 4, 4, 0, 0, 4, 4}) & 15;
}

// 4 scales, each an unsigned E4M3 float | 4 times 8 bytes of E2M1 floats, doubled to be whole
struct NVFP4 : Quant<64, 36, 16, kSigned, 4>, Levelled<NVFP4, 4> {
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static constexpr int group_at(int group) { return group / 2 * 36 + 4 + group % 2 * 16; }
  static INLINE Bytes indices(const uint8_t* a, const uint8_t* b) { return woven_words(a, b); }
  static INLINE Bytes group_indices(const uint8_t* from) { return nibbles_by_eights(from); }

  // Halved. Read as a normal number n, a subnormal one is 2n - 2^-7, and no other is above that.
  static INLINE F32x8 scales_of_two(const uint8_t* a, const uint8_t* b) {
    const U32x8 words =
        __builtin_shufflevector(splat<U32x8>(load<uint32_t>(a)), splat<U32x8>(load<uint32_t>(b)), 0,
                                1, 2, 3, 12, 13, 14, 15);
    const U32x8 bytes = words >> U32x8{0, 8, 16, 24, 0, 8, 16, 24} & 127;
    const F32x8 normal = F32x8((bytes << 20) + (119u << 23));
    const F32x8 value = min(normal, fma8(normal, splat<F32x8>(2.f), splat<F32x8>(-0x1p-7f)));
    return F32x8(U32x8(value) & U32x8(bytes != 127));  // NaN counts as 0
  }
  static void scales(const uint8_t* block, float* scale, float*) {
    const F32x8 twice = scales_of_two(block, block);
    std::memcpy(scale, &twice, kScales * sizeof(float));
  }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    UNROLL for (int i = 0; i < 2; ++i) {
      store(scale + 8 * i, scales_of_two(first + 2 * i * kBytes, first + (2 * i + 1) * kBytes));
    }
  }
};

// half scale | half scale | indices. formats/turboquant.py has the format, and these levels.
template <class Q, int bytes, int width>
struct Turbo : Quant<32, bytes, 16, kSigned, 7>, Levelled<Q, width> {
  static constexpr int group_at(int group) { return group * bytes; }

  static void scales(const uint8_t* block, float* scale, float*) {
    const F32x8 both = eight_halves(U32x4{load<uint32_t>(block)}) * Q::kUnit;
    std::memcpy(scale, &both, 2 * sizeof(float));
  }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    UNROLL for (int i = 0; i < 8; i += 4) {
      auto word = [&](int b) { return load<uint32_t>(first + (i + b) * bytes); };
      store(scale + 2 * i, eight_halves(U32x4{word(0), word(1), word(2), word(3)}) * Q::kUnit);
    }
  }

 private:
  static INLINE F32x8 eight_halves(U32x4 words) {
    const U32x4 padded[2] = {words, {}};
    Floats parts[(8 + kLanes - 1) / kLanes];
    UNROLL for (int i = 0; i < 8; i += kLanes) {
      parts[i / kLanes] = load_halves(reinterpret_cast<const uint8_t*>(padded) + 2 * i);
    }
    return load<F32x8>(parts);
  }
};

struct TQ4_1S : Turbo<TQ4_1S, 20, 4> {
  static constexpr int8_t kLevels[16] = {-104, -79, -62, -48, -36, -25, -15, -5,
                                         5,    15,  25,  36,  48,  62,  79,  104};
  static constexpr float kUnit = 0.0261686f;
  static constexpr float kCentroids[16] = {-2.732590f, -2.069017f, -1.618046f, -1.256231f,
                                           -0.942340f, -0.656759f, -0.388048f, -0.128395f,
                                           0.128395f,  0.388048f,  0.656759f,  0.942340f,
                                           1.256231f,  1.618046f,  2.069017f,  2.732590f};

  static INLINE Bytes indices(const uint8_t* a, const uint8_t* b) {
    return woven_words(a + 4, b + 4);
  }
  static INLINE Bytes group_indices(const uint8_t* block) { return nibbles_by_eights(block + 4); }
};

struct TQ3_1S : Turbo<TQ3_1S, 16, 3> {
  static constexpr int8_t kLevels[8] = {-113, -73, -42, -14, 13, 41, 72, 112};
  static constexpr float kUnit = 0.0177043f;
  static constexpr float kCentroids[8] = {-1.996684f, -1.291398f, -0.740341f, -0.247508f,
                                          0.230106f,  0.725222f,  1.277503f,  1.988943f};

  // Each word gets three of the block's bytes: `triples` says which, counting from 0 to 3.
  static INLINE U32x8 pick(const uint8_t* block, U32x8 triples) {
    return U32x8(
        look_up(reinterpret_cast<const int8_t*>(block), Bytes(triples * 0x030303 + 0x060504)));
  }
  // Six bits to each byte. The other two are of no use.
  static INLINE Bytes spread(U32x8 words) {
    words = (words & 0xffff) | (words << 4 & 0xffff0000);
    return Bytes((words & 0x00ff00ff) | (words << 2 & 0xff00ff00));
  }

  static INLINE Bytes indices(const uint8_t* a, const uint8_t* b) {
    constexpr U32x8 kTwice = {0, 0, 1, 1, 2, 2, 3, 3};
    return spread(
        __builtin_shufflevector(pick(a, kTwice), pick(b, kTwice), 0, 9, 2, 11, 4, 13, 6, 15));
  }
  static INLINE Bytes group_indices(const uint8_t* block) {
    const U32x8 twice = pick(block, U32x8{0, 1, 0, 1, 2, 3, 2, 3});
    return spread(twice >> U32x8{0, 0, 3, 3, 0, 0, 3, 3}) & 7;
  }
};

constexpr uint32_t kTurboNegated = 0x696b4b4a;

// The Walsh-Hadamard transform of 32 values, which is its own inverse.
INLINE void hadamard(F32x8 (&v)[4]) {
  UNROLL for (F32x8& x : v) {
    x = fma8(x, F32x8{1, -1, 1, -1, 1, -1, 1, -1},
             __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6));
    x = fma8(x, F32x8{1, 1, -1, -1, 1, 1, -1, -1},
             __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    x = fma8(x, F32x8{1, 1, 1, 1, -1, -1, -1, -1},
             __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
  }
  const F32x8 a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
  v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
}

// The signs of eight values, over sqrt(32).
INLINE F32x8 turbo_signs(int part) {
  return (1 - 2 * to_floats(fields(kTurboNegated >> 8 * part, 1))) * 0.17677670f;
}

inline void rotate(const float* x, int count, float* out) {
  for (int at = 0; at < count; at += kGroup) {
    F32x8 v[4];
    UNROLL for (int i = 0; i < 4; ++i) v[i] = load<F32x8>(x + at + 8 * i) * turbo_signs(i);
    hadamard(v);
    UNROLL for (int i = 0; i < 4; i += 2) {
      store(out + at + 8 * i, __builtin_shufflevector(v[i], v[i + 1], 0, 2, 4, 6, 8, 10, 12, 14));
      store(out + at + 8 * i + 8,
            __builtin_shufflevector(v[i], v[i + 1], 1, 3, 5, 7, 9, 11, 13, 15));
    }
  }
}

// With the true centroids, and rotated back.
template <class Q>
void decode_turbo_row(const Matrix& matrix, int row, float* out) {
  const uint8_t* block = matrix.data + row * matrix.row_bytes;
  for (int at = 0; at < matrix.columns; at += kGroup, block += Q::kBytes) {
    const Bytes indices = Q::group_indices(block);
    F32x8 v[4];
    for (int j = 0; j < kGroup; ++j) {
      const int index = indices[j / 16 * 16 + j % 2 * 8 + j % 16 / 2];
      v[j / 8][j % 8] = Q::kCentroids[index] * half_at(block + j / 16 * 2) * matrix.scale;
    }
    hadamard(v);
    for (int i = 0; i < 4; ++i) store(out + at + 8 * i, v[i] * turbo_signs(i));
  }
}

}  // namespace pintpot::ISA
