// FP8 weights: a sign, four bits of exponent and three of mantissa, with a scale for each block.
//
// Their range is too wide for int8 codes. Moved into a float16, the same bits are the same number
// over 256, subnormals included, so they are widened as they are read and meet float32 activations.
#pragma once

#include "kernels/common.h"

namespace pintpot::ISA {

// Calls emit(column, Floats) for 16 weights, each over 256.
INLINE void read_fp8(const uint8_t* from, auto emit) {
  constexpr U16x16 kEach = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bytes twice = look_up(reinterpret_cast<const int8_t*>(from), Bytes(kEach * 0x0101));
  U16x16 halves = U16x16(I16x16(twice) >> 1) & 0xbf80;
  UNROLL for (int i = 0; i < 16; i += kLanes) {
    emit(i, load_f16(reinterpret_cast<const uint8_t*>(&halves) + 2 * i));
  }
}

// Calls emit(column, Floats) for a whole row, scales applied.
INLINE void read_fp8_row(const Matrix& matrix, int row, auto emit) {
  const uint8_t* const weights = matrix.data + row * matrix.row_bytes;
  const float* scales = matrix.blocks.of_row(row);
  for (int first = 0; first < matrix.columns; first += matrix.blocks.columns) {
    const float scale = *scales++ * 256;
    const int end = min(first + matrix.blocks.columns, matrix.columns);
    for (int at = first; at < end; at += 16) {
      prefetch(weights + at, kPrefetchAhead);
      read_fp8(weights + at, [&](int i, Floats w) INLINED { emit(at + i, w * scale); });
    }
  }
}

inline void dequantize_fp8_row(const Matrix& matrix, int row, float* out) {
  read_fp8_row(matrix, row, [&](int at, Floats w) INLINED { store(out + at, w); });
}

}  // namespace pintpot::ISA
