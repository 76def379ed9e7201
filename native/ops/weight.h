// Stored weights whose shape has been checked against their bytes.
#pragma once

#include <memory>
#include <span>

#include "runtime/op.h"

namespace pintpot {

// Where matmuls add up the squares of their inputs: see importance.h.
struct Importance {
  std::span<double> squares;  // [matrix][column]
  std::span<int64_t> uses;    // [matrix]
  std::shared_ptr<void> owner;
};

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
      require(size > 0 && size <= kMaxWidth, "a tensor's size is out of range");
    }
    require(codebook.size() == size_t(type.codebook_bytes), "a codebook has the wrong size");
    first_ = {data, row_bytes, int(rows), int(columns), codebook.data()};
    if (type.scales_blocks) set_scales(std::vector(count, 1.f), int(rows), int(columns));
  }

  // A factor for each block of `rows` by `columns` of each matrix. They are copied.
  void set_scales(std::span<const float> values, int rows, int columns) {
    const bool whole = rows >= first_.rows && columns >= first_.columns;
    require(type_->scales_blocks ? rows > 0 && columns > 0 && columns % kGroup == 0
                                 : whole && !type_->is_float(),
            "a tensor's type cannot have such scales");
    rows = std::min(rows, first_.rows), columns = std::min(columns, first_.columns);
    first_.blocks = {nullptr, rows, columns, divide_up(first_.columns, columns)};
    const size_t each = size_t(divide_up(first_.rows, rows)) * first_.blocks.across;
    require(values.size() == each * count_, "a tensor has the wrong number of scales");
    scales_ = std::make_shared<const std::vector<float>>(values.begin(), values.end());
  }

  // One for each row of each matrix. `owner` keeps them alive.
  void set_bias(std::span<const float> values, const std::shared_ptr<void>& owner) {
    require(values.size() == size_t(count_) * rows(), "a bias does not match its tensor");
    bias_ = {owner, values.data()};
  }

  bool has_bias() const { return bias_ != nullptr; }

  // out[row] += factor * bias[row], for some rows of one matrix, if there is a bias.
  void add_bias(const Kernels& kernels, int index, int first_row, int end_row, float factor,
                float* out) const {
    if (!bias_) return;
    const float* bias = bias_.get() + size_t(index) * rows();
    kernels.axpy(out + first_row, bias + first_row, factor, end_row - first_row);
  }

  void set_importance(const Importance& importance) {
    require(importance.uses.size() == size_t(count_) &&
                importance.squares.size() == size_t(count_) * columns(),
            "an importance matrix does not match its tensor");
    importance_ = std::make_shared<const Importance>(importance);
  }

  const Importance* importance() const { return importance_.get(); }

  const WeightKernels& type() const { return *type_; }
  int count() const { return count_; }
  int rows() const { return first_.rows; }
  int columns() const { return first_.columns; }

  Matrix matrix(int index = 0) const {
    Matrix matrix = first_;
    matrix.data += index * stride_;
    if (!scales_) return matrix;
    if (type_->scales_blocks) {
      matrix.blocks.values = scales_->data() + index * (scales_->size() / count_);
    } else {
      matrix.scale = (*scales_)[index];
    }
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
  std::shared_ptr<const std::vector<float>> scales_;
  std::shared_ptr<const float> bias_;
  std::shared_ptr<const Importance> importance_;
};

}  // namespace pintpot
