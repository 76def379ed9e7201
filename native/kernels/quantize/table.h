// Float weights to a quant type's blocks. Every instruction set writes the same bytes.
#pragma once

#include "kernels/table.h"

namespace pintpot {

struct Quantizer {
  const char* name;
  size_t block_weights, block_bytes;
  // `importance` has a positive number for each column. Returns false, with `out` unfinished, if a
  // weight is NaN or too large for float16 scales.
  bool (*quantize)(const float* weights, size_t rows, size_t columns, const float* importance,
                   uint8_t* out);
};

}  // namespace pintpot
