// The vision encoder's part of kernels/table.h.
#pragma once

#include "kernels/table.h"

namespace pintpot {

enum class Activation { kNone, kGeluTanh, kGeluErf };

constexpr int kMaxVisionHeadSize = 128;
constexpr int kKeyBlock = 72;    // patches whose keys and values are packed together
constexpr int kQueryTask = 128;  // patches whose queries pass over them together

// One head of an image. A row of `qkv` has its query at 0, key at `width` and value at 2 * `width`.
struct VisionHead {
  const float* qkv;      // [patches][3 * width]
  const float* cos_sin;  // [patches][2][size / 2]
  uint8_t* blocks;       // block_bytes(size) for each kKeyBlock patches
  float* out;            // [patches][width]
  int patches, width, size;
};

constexpr size_t vision_attention_scratch_bytes(int size) {
  return sizeof(float) * kQueryTask * (2 * size + kKeyBlock + 16);
}

// A matrix of floats through the int16 GEMM. Its `columns` are padded to whole groups, and the
// operands are kInt16, with zeros after the true width.
struct Int16Matmul {
  const char* type;
  void (*multiply)(const MatmulArgs&);
};

struct VisionKernels {
  Int16Matmul int16_matmul[3];  // null where that GEMM is no faster than floats
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float epsilon,
                     int count, float* out);
  // x = activation(x + bias)
  void (*bias_activation)(float* x, const float* bias, Activation, int count);
  size_t (*block_bytes)(int size);
  void (*pack_block)(const VisionHead&, int block);
  // For up to kQueryTask patches from `first` on, once every block is packed.
  void (*attend)(const VisionHead&, int first, uint8_t* scratch);
};

}  // namespace pintpot
