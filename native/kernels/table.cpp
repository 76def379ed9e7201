// One instruction set's table of kernels. Compiled once for each header in simd/.
#include PINTPOT_SIMD_HEADER

#include "kernels/delta_net.h"
#include "kernels/elementwise.h"
#include "kernels/matmul/float_matmul.h"
#include "kernels/matmul/fp8_matmul.h"
#include "kernels/matmul/int8_matvec.h"
#include "kernels/matmul/int8_matvec_turbo.h"
#include "kernels/quants/i_quants.h"
#include "kernels/quants/k_quants.h"
#include "kernels/quants/nvfp4.h"
#include "kernels/roofline.h"
#ifdef PINTPOT_WIDE_GEMM
#include "kernels/matmul/int16_gemm.h"
#endif

namespace pintpot::ISA {

#ifdef PINTPOT_WIDE_GEMM
constexpr auto quantize_for_gemm = quantize_to_shorts, quantize_for_turbo_gemm = quantize_to_shorts;
template <class Q>
constexpr auto turbo_gemm = gemm<Q>;
#else
// Where int8 products are the cheapest, the matvec's tiles of tokens are the GEMM.
constexpr auto quantize_for_gemm = quantize_to_bytes, quantize_for_turbo_gemm = quantize_to_stripes;
template <class Q>
constexpr auto gemm = matvec<Q>;
template <class Q>
constexpr auto turbo_gemm = turbo_matvec<Q>;
#endif

template <class Type>
constexpr WeightKernels floats(const char* name) {
  return {name,
          1,
          Type::kBytes,
          0,
          decode_float_row<Type>,
          {float_matmul<Type, kShort>, float_matmul<Type, kLong>}};
}

template <class Q>
constexpr WeightKernels quantized(const char* name) {
  return {name,
          Q::kWeights,
          Q::kBytes,
          Q::kCodebookBytes,
          decode_quantized_row<Q>,
          {matvec<Q>, gemm<Q>},
          {kRounded, kRounded}};
}

template <class Q>
constexpr WeightKernels rotated(const char* name) {
  return {name,
          Q::kWeights,
          Q::kBytes,
          0,
          decode_turbo_row<Q>,
          {turbo_matvec<Q>, turbo_gemm<Q>},
          {kRotated, kRotated}};
}

constexpr WeightKernels kFp8 = {
    "FP8", kGroup, kGroup, 0, decode_fp8_row, {fp8_matvec, fp8_gemm}, {kFloats, kFp8GemmInput},
    true};

#define TEXT(name) #name
#define NAME_OF(name) TEXT(name)
#define QUANTIZED(type) quantized<type>(#type)

constexpr WeightKernels kWeightTypes[] = {
    floats<F32>("F32"),        floats<F16>("F16"),
    QUANTIZED(Q8_0),           QUANTIZED(Q4_K),
    QUANTIZED(IQ3_S),          QUANTIZED(IQ3_S_NIBBLES),
    rotated<TQ4_1S>("TQ4_1S"), kFp8,
#ifndef PINTPOT_FEW_TYPES
    floats<BF16>("BF16"),      QUANTIZED(Q4_0),
    QUANTIZED(Q4_1),           QUANTIZED(Q5_0),
    QUANTIZED(Q5_1),           QUANTIZED(Q2_K),
    QUANTIZED(Q3_K),           QUANTIZED(Q5_K),
    QUANTIZED(Q6_K),           QUANTIZED(IQ1_S),
    QUANTIZED(IQ1_M),          QUANTIZED(IQ2_XXS),
    QUANTIZED(IQ2_XS),         QUANTIZED(IQ2_S),
    QUANTIZED(IQ3_XXS),        QUANTIZED(IQ4_NL),
    QUANTIZED(IQ4_XS),         QUANTIZED(MXFP4),
    QUANTIZED(NVFP4),          rotated<TQ3_1S>("TQ3_1S"),
#endif
};

extern const AttentionKernels kAttention;
extern const VisionKernels kVision;
extern const LogitKernels kLogits;
extern const std::span<const Encoder> kEncoders;

// Constant data: no instruction of this set runs until the CPU is known to have it.
extern constinit const Kernels kTable = {
    .name = NAME_OF(ISA),
    .weight_types = kWeightTypes,
    .weight_type_count = sizeof kWeightTypes / sizeof *kWeightTypes,
    .attention = &kAttention,
    .vision = &kVision,
    .logits = &kLogits,
    .encoders = &kEncoders,
    .quantize = {quantize_to_bytes, quantize_for_gemm},
    .rotate = rotate,
    .quantize_rotated = {quantize_to_stripes, quantize_for_turbo_gemm},
    .rms_norm = rms_norm,
    .set_length = set_length,
    .swiglu = swiglu,
    .scale_and_gate = scale_and_gate,
    .add_scaled = add_scaled,
    .convolve = convolve,
    .delta_scan = delta_scan,
    .widen_iq3_s = widen_iq3_s,
    .read_through = read_through,
    .multiply_floats = multiply_floats,
};

}  // namespace pintpot::ISA
