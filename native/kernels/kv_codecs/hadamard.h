// The rotation that spreads a head's outliers before it is rounded: signs, then a Hadamard matrix.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

// kv_codecs.SIGNS, lowest word first.
constexpr uint64_t kSigns[] = {0x5eaca5ed46a6a57d, 0x097735683bf146fc, 0xdddc6325950a4f92,
                               0x9ac05627929a1f42};
constexpr int kMaxRotation = 256;

INLINE int rotation_size(int head_size) { return min(head_size & -head_size, kMaxRotation); }

// Also makes up for the Hadamard matrix, whose entries here are 1 and -1.
inline void apply_signs(float* head, int head_size) {
  const F32x8 factor = splat<F32x8>(1 / __builtin_sqrtf(rotation_size(head_size)));
  for (int at = 0; at < head_size; at += 8) {
    const uint32_t bits = kSigns[at % kMaxRotation / 64] >> at % 64;
    const U32x8 flips = splat<U32x8>(bits) >> U32x8{0, 1, 2, 3, 4, 5, 6, 7} << 31;
    store(head + at, load<F32x8>(head + at) * F32x8(U32x8(factor) ^ flips));
  }
}

inline void apply_hadamard(float* head, int head_size) {
  for (int at = 0; at < head_size; at += 8) {
    F32x8 x = load<F32x8>(head + at);
    x = x * F32x8{1, -1, 1, -1, 1, -1, 1, -1} +
        F32x8{x[1], x[0], x[3], x[2], x[5], x[4], x[7], x[6]};
    x = x * F32x8{1, 1, -1, -1, 1, 1, -1, -1} +
        F32x8{x[2], x[3], x[0], x[1], x[6], x[7], x[4], x[5]};
    x = x * F32x8{1, 1, 1, 1, -1, -1, -1, -1} +
        F32x8{x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]};
    store(head + at, x);
  }
  for (int reach = 8; reach < rotation_size(head_size); reach *= 2) {
    for (int first = 0; first < head_size; first += 2 * reach) {
      for (float* at = head + first; at < head + first + reach; at += 8) {
        const F32x8 a = load<F32x8>(at), b = load<F32x8>(at + reach);
        store(at, a + b);
        store(at + reach, a - b);
      }
    }
  }
}

inline void rotate_head(float* head, int head_size) {
  apply_signs(head, head_size);
  apply_hadamard(head, head_size);
}

inline void unrotate_head(float* head, int head_size) {
  apply_hadamard(head, head_size);
  apply_signs(head, head_size);
}

}  // namespace pintpot::ISA
