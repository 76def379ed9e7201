// TurboQuant's weight types. formats/turboquant.py has the format, and the kernels' int8 levels.
// A byte holds neighbours, so each 16 codes come evens first. So do the results of `rotate`.
#pragma once

#include "kernels/quants/quant.h"

namespace pintpot::ISA {

// The first 16 bytes, then the second.
INLINE U32x8 load_two(const uint8_t* first, const uint8_t* second) {
  return SHUFFLE(load<U32x4>(first), load<U32x4>(second), 0, 1, 2, 3, 4, 5, 6, 7);
}

// half scale | half scale | indices. Q::indices(a, b) gives those of two blocks, two in each byte.
template <class Q, int bytes, int width>
struct Turbo : Quant<32, bytes, 16, kSigned, 7> {
  static constexpr int kWidth = width;

  static void scales(const uint8_t* block, float* scale, float*) {
    const F32x8 both = widen_f16(U32x4{load<uint32_t>(block)}) * Q::kLevelScale;
    std::memcpy(scale, &both, 2 * sizeof(float));
  }
  static void eight_scales(const uint8_t* first, float* scale, float*) {
    UNROLL for (int i = 0; i < 8; i += 4) {
      store(scale + 2 * i, widen_f16(first_words<bytes>(first + i * bytes)) * Q::kLevelScale);
    }
  }

  static INLINE void codes(const uint8_t* block, const int8_t*, auto emit) {
    emit(0, look_up(kBiased<Q, 0>.of, Q::group_indices(block)));
  }
};

struct TQ4_1S : Turbo<TQ4_1S, 20, 4> {
  static constexpr int8_t kLevels[16] = {-104, -79, -62, -48, -36, -25, -15, -5,
                                         5,    15,  25,  36,  48,  62,  79,  104};
  static constexpr float kLevelScale = 0.0261686f;
  static constexpr float kCentroids[16] = {-2.732590f, -2.069017f, -1.618046f, -1.256231f,
                                           -0.942340f, -0.656759f, -0.388048f, -0.128395f,
                                           0.128395f,  0.388048f,  0.656759f,  0.942340f,
                                           1.256231f,  1.618046f,  2.069017f,  2.732590f};

  static INLINE U32x8 indices(const uint8_t* a, const uint8_t* b) { return load_two(a + 4, b + 4); }
  static INLINE Bytes group_indices(const uint8_t* block) { return nibbles_by_eights(block + 4); }
};

struct TQ3_1S : Turbo<TQ3_1S, 16, 3> {
  static constexpr int8_t kLevels[8] = {-113, -73, -42, -14, 13, 41, 72, 112};
  static constexpr float kLevelScale = 0.0177043f;
  static constexpr float kCentroids[8] = {-1.996684f, -1.291398f, -0.740341f, -0.247508f,
                                          0.230106f,  0.725222f,  1.277503f,  1.988943f};

  // Each word's low 24 bits, six to a byte. The other two of each byte are of no use.
  static INLINE Bytes spread(U32x8 words) {
    words = (words & 0xffff) | (words << 4 & 0xffff0000);
    return Bytes((words & 0x00ff00ff) | (words << 2 & 0xff00ff00));
  }

  static INLINE U32x8 indices(const uint8_t* a, const uint8_t* b) {
    const Bytes x = Bytes(load_two(a, b));
    return U32x8(
        spread(U32x8(SHUFFLE(x, x, 4, 5, 6, 6, 7, 8, 9, 9, 10, 11, 12, 12, 13, 14, 15, 15, 20, 21,
                             22, 22, 23, 24, 25, 25, 26, 27, 28, 28, 29, 30, 31, 31))));
  }
  static INLINE Bytes group_indices(const uint8_t* block) {
    const Bytes picks = Bytes(U32x8{0, 1, 0, 1, 2, 3, 2, 3} * 0x030303 + 0x060504);
    const U32x8 twice = U32x8(look_up(reinterpret_cast<const int8_t*>(block), picks));
    return spread(twice >> U32x8{0, 0, 3, 3, 0, 0, 3, 3}) & 7;
  }
};

constexpr uint32_t kTurboNegated = 0x696b4b4a;

// The Walsh-Hadamard transform of 32 values, which is its own inverse.
INLINE void hadamard(F32x8 (&v)[4]) {
  UNROLL for (F32x8& x : v) {
    x = fma8(x, F32x8{1, -1, 1, -1, 1, -1, 1, -1}, SHUFFLE(x, x, 1, 0, 3, 2, 5, 4, 7, 6));
    x = fma8(x, F32x8{1, 1, -1, -1, 1, 1, -1, -1}, SHUFFLE(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    x = fma8(x, F32x8{1, 1, 1, 1, -1, -1, -1, -1}, SHUFFLE(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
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
      store(out + at + 8 * i, SHUFFLE(v[i], v[i + 1], 0, 2, 4, 6, 8, 10, 12, 14));
      store(out + at + 8 * i + 8, SHUFFLE(v[i], v[i + 1], 1, 3, 5, 7, 9, 11, 13, 15));
    }
  }
}

// With the true centroids, and rotated back.
template <class Q>
void dequantize_turbo_row(const Matrix& matrix, int row, float* out) {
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
