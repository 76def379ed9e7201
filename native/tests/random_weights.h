// Weights of any type, from random bytes, in buffers of the exact size.
#pragma once

#include <cmath>
#include <deque>
#include <map>
#include <random>
#include <string>

#include "ops/fused_moe.h"
#include "ops/rowwise.h"
#include "runtime/dispatch.h"

namespace pintpot {

using Floats = std::vector<float>;
constexpr int kHidden = 256;
constexpr float kFp8Scale = 1e-3f;

// A random codebook for one type, and some random blocks whose weights are of a moderate size.
struct SampleBlocks {
  static constexpr int kBlocks = 61;

  std::vector<int8_t> codebook;
  std::vector<uint8_t> blocks;

  explicit SampleBlocks(const std::string& name) {
    const WeightKernels& type = find_weight_type(find_kernels("portable"), name);
    std::mt19937 random(0);
    codebook.resize(type.codebook_bytes);
    for (int8_t& entry : codebook)
      entry = name.starts_with("IQ1") ? random() % 3 - 1 : random() % 64;
    blocks.resize(kBlocks * type.block_bytes);
    for (size_t at = 0; at < blocks.size(); at += type.block_bytes) {
      do {
        for (int i = 0; i < type.block_bytes; ++i) blocks[at + i] = random();
      } while (!is_moderate(type, &blocks[at]));
    }
  }

  static const SampleBlocks& of(const std::string& name) {
    static std::map<std::string, SampleBlocks> made;
    return made.try_emplace(name, name).first->second;
  }

 private:
  bool is_moderate(const WeightKernels& type, const uint8_t* block) const {
    float values[kSuperBlock], squares = 0;
    const BlockScales scales = {&kFp8Scale, 1, type.block_weights, 1};
    type.dequantize_row({block, 0, 1, type.block_weights, codebook.data(), 1, scales}, 0, values);
    for (int i = 0; i < type.block_weights; ++i) squares += values[i] * values[i];
    return squares > 1e-3f * type.block_weights && squares < type.block_weights;
  }
};

// The same seed makes the same model for each instruction set.
class RandomWeights {
 public:
  // With `corrupt`, the bytes are wholly random, NaN and infinite scales included.
  RandomWeights(const Kernels& kernels, const char* type, bool corrupt = false)
      : kernels_(kernels), type_(find_weight_type(kernels, type)), corrupt_(corrupt) {}

  Floats floats(size_t count, float mean, float deviation) {
    Floats values(count);
    std::normal_distribution gaussian(mean, deviation);
    for (float& value : values) value = gaussian(random_);
    return values;
  }

  void scramble(uint8_t* bytes, size_t count) {
    for (size_t i = 0; i < count; ++i) bytes[i] = random_();
  }

  Norm norm(int width) { return {floats(width, 1, 0.1f), 1e-6f}; }

  // Of the type under test.
  Weight stored(int rows, int columns, int count = 1) {
    const SampleBlocks& samples = SampleBlocks::of(type_.name);
    const size_t each = type_.block_bytes, row_bytes = columns / type_.block_weights * each;
    auto& data = buffers_.emplace_back(size_t(count) * rows * row_bytes);
    for (size_t at = 0; at < data.size(); at += each) {
      std::copy_n(&samples.blocks[random_() % SampleBlocks::kBlocks * each], each, &data[at]);
    }
    if (corrupt_) scramble(data.data(), data.size());
    Weight weight(type_, data.data(), count, rows * row_bytes, rows, row_bytes, samples.codebook);
    if (type_.scales_blocks) {
      const size_t blocks = size_t(count) * divide_up(rows, 8) * divide_up(columns, 96);
      weight.set_scales(floats(blocks, kFp8Scale, kFp8Scale / 4), 8, 96);
    }
    return weight;
  }

  FeedForward block(int count) {
    return {stored(96, kHidden, count), stored(96, kHidden, count), stored(kHidden, 96, count)};
  }

  Weight exact(int rows, int columns) {
    const Floats values = floats(size_t(rows) * columns, 0, 1 / std::sqrt(columns));
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    const auto& data = buffers_.emplace_back(bytes, bytes + 4 * values.size());
    return Weight(find_weight_type(kernels_, "F32"), data.data(), 1, 0, rows, 4 * columns, {});
  }

  void add_bias(Weight& weight) {
    const auto values = std::make_shared<Floats>(floats(weight.count() * weight.rows(), 0, 1));
    weight.set_bias(*values, values);
  }

  // Makes its matmuls add to an importance matrix.
  void track_importance(Weight& weight) {
    weight.set_importance({squares_.emplace_back(weight.count() * weight.columns()),
                           uses_.emplace_back(weight.count()), nullptr});
  }

 private:
  const Kernels& kernels_;
  const WeightKernels& type_;
  const bool corrupt_;
  std::mt19937 random_{1};
  std::deque<std::vector<uint8_t>> buffers_;
  std::deque<std::vector<double>> squares_;
  std::deque<std::vector<int64_t>> uses_;
};

}  // namespace pintpot
