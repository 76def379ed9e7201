// Stored weights whose shape has been checked against their bytes.
#pragma once

#include <span>

#include "runtime/op.h"

namespace pintpot {

// One matrix, or a stack of them. The caller vouches that `count` runs of `rows * row_bytes` bytes,
// `stride` apart, are readable and outlive the program.
class Weight {
 public:
  Weight(const WeightKernels& type, const uint8_t* data, size_t count, size_t stride, size_t rows,
         size_t row_bytes, std::span<const int8_t> codebook)
      : type_(&type), count_(int(count)), stride_(stride) {
    const size_t columns = row_bytes / type.block_bytes * type.block_weights;
    require(row_bytes % type.block_bytes == 0, "a row is not a whole number of blocks");
    for (size_t size : {count, rows, columns}) {
      require(size > 0 && size <= kLargestWidth, "a tensor's size is out of range");
    }
    require(codebook.size() == size_t(type.codebook_bytes), "a code book has the wrong size");
    first_ = {data, row_bytes, int(rows), int(columns), codebook.data()};
  }

  const WeightKernels& type() const { return *type_; }
  int count() const { return count_; }
  int rows() const { return first_.rows; }
  int columns() const { return first_.columns; }

  Matrix matrix(int index = 0) const {
    Matrix matrix = first_;
    matrix.data += index * stride_;
    return matrix;
  }

  void expect(int count, int rows, int columns) const {
    require(count == count_ && rows == first_.rows && columns == first_.columns,
            "a tensor's shape does not match its layer");
  }

 private:
  const WeightKernels* type_;
  int count_;
  size_t stride_;
  Matrix first_;
};

// A row of activations, and room for its quantised copy. Matrices of floats read the first.
struct Activations {
  const float* floats;
  uint8_t* quantized;

  const void* for_weight(const Weight& weight) const {
    return weight.type().is_float() ? static_cast<const void*>(floats) : quantized;
  }
};

}  // namespace pintpot
