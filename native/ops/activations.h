// An input in the formats that its matrices read. Each is made once, however many read it.
#pragma once

#include "ops/weight.h"

namespace pintpot {

// A row of activations, and room for its quantised copies.
struct Activations {
  const float* floats;
  uint8_t* quantized;
};

class InputFormats {
 public:
  // Every reader has the same number of columns.
  void add_reader(const Weight& weight) {
    columns_ = weight.columns();
    for (Path path : {kMatvec, kGemm}) {
      const InputFormat format = weight.type().input[path];
      if (format != kFloats && !copy_[path][format]) copy_[path][format] = ++copies_[path];
    }
  }

  size_t row_bytes() const {
    return std::max(copies_[kMatvec], copies_[kGemm]) * quantized_bytes(columns_);
  }

  // `scratch` is a matmul's.
  void convert(const Kernels& kernels, Path path, const Activations& x, uint8_t* scratch) const {
    for (InputFormat format : {kInt8, kInterleaved, kInt16, kRotated}) {
      if (!copy_[path][format]) continue;
      float* const rotated = reinterpret_cast<float*>(scratch);
      if (format == kRotated) kernels.rotate(x.floats, columns_, rotated);
      kernels.quantize[path][format](format == kRotated ? rotated : x.floats, columns_,
                                     copy_of(x, path, format));
    }
  }

  // What this reader takes, once `x` is converted.
  const void* input(const Weight& reader, Path path, const Activations& x) const {
    const InputFormat format = reader.type().input[path];
    return format == kFloats ? static_cast<const void*>(x.floats) : copy_of(x, path, format);
  }

 private:
  uint8_t* copy_of(const Activations& x, Path path, InputFormat format) const {
    return x.quantized + (copy_[path][format] - 1) * quantized_bytes(columns_);
  }

  int columns_ = 0, copies_[2] = {};
  int copy_[2][kQuantizedFormats] = {};  // each format's place, from 1; 0 if nothing reads it
};

}  // namespace pintpot
