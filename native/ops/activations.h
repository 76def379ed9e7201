// An input in the formats that its matrices read. Each is made once, however many read it.
#pragma once

#include "ops/weight.h"

namespace pintpot {

// A row of activations, and room for its quantised copy and then its rotated one.
struct Activations {
  const float* floats;
  uint8_t* quantized;

  const void* for_weight(const Weight& weight, Path path) const {
    const InputFormat input = weight.type().input[path];
    if (input == kFloats) return floats;
    return quantized + (input == kRotated ? quantized_bytes(weight.columns()) : 0);
  }
};

class InputFormats {
 public:
  // Every reader has the same number of columns.
  void add_reader(const Weight& weight) {
    columns_ = weight.columns();
    for (Path path : {kMatvec, kGemm}) wanted_[path][weight.type().input[path]] = true;
  }

  size_t row_bytes() const { return (1 + wanted_[kMatvec][kRotated]) * quantized_bytes(columns_); }

  // `scratch` is a matmul's.
  void convert(const Kernels& kernels, Path path, const Activations& x, uint8_t* scratch) const {
    if (wanted_[path][kQuantized]) kernels.quantize[path](x.floats, columns_, x.quantized);
    if (!wanted_[path][kRotated]) return;
    float* const rotated = reinterpret_cast<float*>(scratch);
    kernels.rotate(x.floats, columns_, rotated);
    kernels.quantize_rotated[path](rotated, columns_, x.quantized + quantized_bytes(columns_));
  }

 private:
  int columns_ = 0;
  bool wanted_[2][3] = {};
};

}  // namespace pintpot
