// One instruction set's kernels for the vision encoder.
#include PINTPOT_SIMD_HEADER

#include "kernels/vision/attention.h"
#ifdef PINTPOT_INT16_GEMM
#include "kernels/matmul/int16_gemm.h"
#endif

namespace pintpot::ISA {
namespace vision {

void layer_norm(const float* x, const float* weight, const float* bias, float epsilon, int count,
                float* out) {
  Floats total = {};
  for (int at = 0; at < count; at += kLanes) {
    total += at + kLanes <= count ? load<Floats>(x + at) : load_part(x + at, count - at);
  }
  const float mean = sum(total) / count;
  map(out, count, [=](Floats v) { return v - mean; }, x);
  const float factor = 1 / __builtin_sqrtf(dot(out, out, count) / count + epsilon);
  map(
      out, count, [=](Floats v, Floats w, Floats b) { return fma(v * factor, w, b); }, out, weight,
      bias);
}

// (1 + tanh(u)) / 2 is sigmoid(2 u).
INLINE Floats gelu_tanh(Floats x) { return gated(x, x * (1.59576912f + 0.07135482f * x * x)); }

void bias_activation(float* x, const float* bias, Activation activation, int count) {
  if (activation == Activation::kGeluTanh) {
    return map(x, count, [](Floats v, Floats b) { return gelu_tanh(v + b); }, x, bias);
  }
  map(x, count, [](Floats v, Floats b) { return v + b; }, x, bias);
  if (activation == Activation::kGeluErf) {  // once for each image, so not worth vectors
    for (int i = 0; i < count; ++i) x[i] *= 0.5f + 0.5f * __builtin_erff(x[i] * 0.70710678f);
  }
}

#ifdef PINTPOT_INT16_GEMM
template <class Type>
void int16_matmul(const MatmulArgs& args) {
  int16::multiply_unpacked(args, int16::unpack_float_rows<Type>);
}
#else
template <class Type>
constexpr void (*int16_matmul)(const MatmulArgs&) = nullptr;
#endif

}  // namespace vision

extern constinit const VisionKernels kVision = {
    .int16_matmul = {{"F32", vision::int16_matmul<F32>},
                     {"F16", vision::int16_matmul<F16>},
                     {"BF16", vision::int16_matmul<BF16>}},
    .layer_norm = vision::layer_norm,
    .bias_activation = vision::bias_activation,
    .block_bytes = vision::block_bytes,
    .pack_block = vision::pack_block,
    .attend = vision::attend,
};

}  // namespace pintpot::ISA
