// The unquantised types, which are widened to float32 as they are read.
#pragma once

#include "kernels/common.h"

namespace pintpot::ISA {

struct F32 {
  static constexpr int kBytes = 4;
  static Floats read(const uint8_t* from) { return load<Floats>(from); }
};

struct F16 {
  static constexpr int kBytes = 2;
  static Floats read(const uint8_t* from) { return load_f16(from); }
};

struct BF16 {
  static constexpr int kBytes = 2;
  static Floats read(const uint8_t* from) { return load_bf16(from); }
};

// The end of a row: fewer values than a vector holds, and zeros after them.
template <class Type>
Floats read_part(const uint8_t* from, int count) {
  uint8_t padded[sizeof(Floats)] = {};
  std::memcpy(padded, from, count * Type::kBytes);
  return Type::read(padded);
}

template <class Type>
void dequantize_float_row(const Matrix& matrix, int row, float* out) {
  const uint8_t* from = matrix.data + row * matrix.row_bytes;
  int at = 0;
  for (; at + kLanes <= matrix.columns; at += kLanes) {
    store(out + at, Type::read(from + at * Type::kBytes));
  }
  const Floats rest = read_part<Type>(from + at * Type::kBytes, matrix.columns - at);
  std::memcpy(out + at, &rest, (matrix.columns - at) * sizeof(float));
}

}  // namespace pintpot::ISA
