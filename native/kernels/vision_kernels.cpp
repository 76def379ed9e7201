// One instruction set's kernels for the vision encoder. Compiled once for each header in simd/.
#include PINTPOT_SIMD_HEADER

#include "kernels/vision_attention.h"
#ifdef PINTPOT_WIDE_GEMM
#include "kernels/gemm.h"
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

void finish_row(float* x, const float* bias, Activation activation, int count) {
  if (activation == Activation::kGeluTanh) {
    return map(x, count, [](Floats v, Floats b) { return gelu_tanh(v + b); }, x, bias);
  }
  map(x, count, [](Floats v, Floats b) { return v + b; }, x, bias);
  if (activation == Activation::kGeluErf) {  // once for each image, so not worth vectors
    for (int i = 0; i < count; ++i) x[i] *= 0.5f + 0.5f * __builtin_erff(x[i] * 0.70710678f);
  }
}

#ifdef PINTPOT_WIDE_GEMM
template <class Type>
void round_rows(const Matrix& padded, int first_row, int rows, const Unpacked& to) {
  Matrix stored = padded;
  stored.columns = padded.row_bytes / Type::kBytes;
  float* const x = to.work;
  for (int r = 0; r < rows; ++r) {
    std::memset(x + padded.columns - kGroup, 0, kGroup * sizeof(float));
    decode_float_row<Type>(stored, first_row + r, x);
    Floats squares[2] = {}, peaks = {};
    for (int i = 0; i < padded.columns; i += 2 * kLanes) {
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + kLanes);
      squares[0] = fma(a, a, squares[0]), squares[1] = fma(b, b, squares[1]);
      peaks = max(peaks, max(abs(a), abs(b)));
    }
    const float length = __builtin_sqrtf(sum(squares[0] + squares[1]));
    const float unit = to.units[r] = max(highest(peaks) / kWeightPeak, length / kWeightLength);
    const float factor = unit > 1e-20f ? 1 / unit : 0;
    uint8_t* const out = to.codes + 64 * r;
    U32x8 crossing = {};
    for (int i = 0; i < padded.columns; i += kGroup) {
      const U16x16 a = round_to_shorts(x + i, factor), b = round_to_shorts(x + i + 8, factor);
      store(out + 2 * kTileRows * i, a);
      store(out + 2 * kTileRows * i + 32, b);
      crossing += dot_shorts(a, b);
    }
    to.crossings[r] = sum8(crossing);
  }
}

template <class Type>
void rounded(const Product& product) {
  multiply_unpacked(product, round_rows<Type>);
}
#else
template <class Type>
constexpr void (*rounded)(const Product&) = nullptr;
#endif

}  // namespace vision

extern constinit const VisionKernels kVision = {
    .rounded = {{"F32", vision::rounded<F32>},
                {"F16", vision::rounded<F16>},
                {"BF16", vision::rounded<BF16>}},
    .layer_norm = vision::layer_norm,
    .finish_row = vision::finish_row,
    .block_bytes = vision::block_bytes,
    .pack_block = vision::pack_block,
    .attend = vision::attend,
};

}  // namespace pintpot::ISA
