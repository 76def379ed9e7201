// One block of a vision encoder on random values, for self_test.cpp to compare instruction sets by.
#pragma once

#include <random>
#include <vector>

#include "ops/vision.h"
#include "runtime/dispatch.h"

namespace pintpot {

// No size is a whole number of vectors, groups, tiles or blocks.
inline std::vector<float> run_vision_block(const Kernels& kernels) {
  constexpr int kPatches = 149, kHeads = 3, kHeadSize = 76, kWidth = kHeads * kHeadSize;
  std::mt19937 random(0);
  auto floats = [&](size_t count, float deviation) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, deviation)(random);
    return values;
  };
  VisionProgram vision(kernels, kPatches, kHeads, kHeadSize, kWidth, 2);
  vision.start();
  auto linear = [&](const std::vector<float>& x, int outputs, Activation activation) {
    const auto weights = floats(outputs * kWidth, 0.1f);
    const Weight weight(find_weight_type(kernels, "F32"), (const uint8_t*)weights.data(), 1, 0,
                        outputs, 4 * kWidth, {});
    std::vector<float> out(kPatches * outputs);
    vision.linear(x, weight, floats(outputs, 0.3f), activation, false, out);
    return out;
  };
  const auto stream = floats(kPatches * kWidth, 3), gain = floats(kWidth, 1);
  std::vector<float> x(stream.size());
  vision.layer_norm(stream, gain, floats(kWidth, 0.3f), 1e-6f, x);
  const auto qkv = linear(x, 3 * kWidth, Activation::kNone);
  vision.attention(qkv, floats(kPatches * kHeadSize, 0.7f), x);
  return linear(linear(x, kWidth, Activation::kGeluTanh), 37, Activation::kGeluErf);
}

}  // namespace pintpot
