// One block of a vision encoder on random values, for self_test.cpp to compare instruction sets by.
#pragma once

#include "ops/vision.h"
#include "tests/random_weights.h"

namespace pintpot {

// No size is a whole number of vectors, groups, tiles or blocks.
inline Floats run_vision_block(const Kernels& kernels) {
  constexpr int kPatches = 149, kHeads = 3, kHeadSize = 76, kWidth = kHeads * kHeadSize;
  RandomWeights random(kernels, "F32");
  auto floats = [&](size_t count, float deviation) { return random.floats(count, 0, deviation); };
  VisionProgram vision(kernels, kPatches, kHeads, kHeadSize, kWidth, 2);
  vision.start();
  auto linear = [&](const Floats& x, int outputs, Activation activation) {
    const auto weights = floats(outputs * kWidth, 0.1f);
    const Weight weight(find_weight_type(kernels, "F32"), (const uint8_t*)weights.data(), 1, 0,
                        outputs, 4 * kWidth, {});
    Floats out(kPatches * outputs);
    vision.linear(x, weight, floats(outputs, 0.3f), activation, false, out);
    return out;
  };
  const auto stream = floats(kPatches * kWidth, 3), gain = floats(kWidth, 1);
  Floats x(stream.size());
  vision.layer_norm(stream, gain, floats(kWidth, 0.3f), 1e-6f, x);
  const auto qkv = linear(x, 3 * kWidth, Activation::kNone);
  vision.attention(qkv, floats(kPatches * kHeadSize, 0.7f), x);
  return linear(linear(x, kWidth, Activation::kGeluTanh), 37, Activation::kGeluErf);
}

}  // namespace pintpot
