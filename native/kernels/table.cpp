// One instruction set's table of kernels. List a new quant type, matvec or GEMM here.
#include PINTPOT_SIMD_HEADER

#include "kernels/coarse_head.h"
#include "kernels/delta_net.h"
#include "kernels/elementwise.h"
#include "kernels/matmul/float_matmul.h"
#include "kernels/matmul/fp8_matmul.h"
#include "kernels/matmul/int8_column_matvec.h"
#include "kernels/matmul/int8_gemm.h"
#include "kernels/matmul/int8_matvec.h"
#include "kernels/matmul/int8_matvec_turbo.h"
#include "kernels/quants/i_quants.h"
#include "kernels/quants/k_quants.h"
#include "kernels/quants/nvfp4.h"
#include "kernels/roofline.h"
#ifdef PINTPOT_INT16_GEMM
#include "kernels/matmul/int16_gemm.h"
#endif

namespace pintpot::BASE_ISA {
extern const VisionKernels kVision;
extern const LogitKernels kLogits;
extern const std::span<const Quantizer> kQuantizers;
}  // namespace pintpot::BASE_ISA

namespace pintpot::ISA {

struct Matmul {
  void (*multiply)(const MatmulArgs&);
  InputFormat input;
};

template <class Q>
constexpr Matmul matvec_for() {
  if constexpr (kFusedDot && requires { typename Q::AsBytes; }) {
    return matvec_for<typename Q::AsBytes>();
  } else if constexpr (kFusedDot && requires { Q::kHasColumns; }) {
    return {int8::column_matvec<Q>, kInt8};
  } else {
    return {int8_matvec<Q>, kInterleaved};
  }
}

// Without a dot product instruction, int8 beats int16 only on small unsigned codes.
template <class Q>
constexpr Matmul gemm_for() {
  if constexpr (kFusedDot && requires { typename Q::AsBytes; }) {
    return gemm_for<typename Q::AsBytes>();
#ifdef PINTPOT_NARROW_SUMS
  } else if constexpr (!Q::kHasOffset) {
    return {int16::gemm<Q>, kInt16};
#endif
  } else {
    return {int8::gemm<Q>, kInt8};
  }
}

#ifdef PINTPOT_INT16_GEMM
constexpr auto quantize_int16 = int16::quantize_row;
#else
constexpr decltype(&int8::quantize_row) quantize_int16 = nullptr;
#endif
constexpr auto quantize_rotated = kFusedDot ? int8::quantize_row : quantize_int16;

template <class Type>
constexpr WeightKernels floats(const char* name) {
  return {name,
          1,
          Type::kBytes,
          0,
          dequantize_float_row<Type>,
          {float_matmul<Type, kMatvec>, float_matmul<Type, kGemm>}};
}

template <class Q>
constexpr WeightKernels quantized(const char* name) {
  return {name,
          Q::kWeights,
          Q::kBytes,
          Q::kCodebookBytes,
          dequantize_row<Q>,
          {matvec_for<Q>().multiply, gemm_for<Q>().multiply},
          {matvec_for<Q>().input, gemm_for<Q>().input}};
}

template <class Q>
constexpr WeightKernels rotated(const char* name) {
  return {name,
          Q::kWeights,
          Q::kBytes,
          0,
          dequantize_turbo_row<Q>,
          {turbo_matvec<Q>, gemm_for<Q>().multiply},
          {kRotated, kRotated}};
}

constexpr WeightKernels kFp8 = {
    "FP8", kGroup, kGroup, 0, dequantize_fp8_row, {fp8_matvec, fp8_gemm}, {kFloats, kFp8GemmInput},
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
    QUANTIZED(Q2_0),
#endif
};

extern const AttentionKernels kAttention;

// Constant data: no instruction of this set runs until the CPU is known to have it.
extern constinit const Kernels kTable = {
    .name = NAME_OF(ISA),
    .weight_types = kWeightTypes,
    .weight_type_count = sizeof kWeightTypes / sizeof *kWeightTypes,
    .attention = &kAttention,
    .vision = &BASE_ISA::kVision,
    .logits = &BASE_ISA::kLogits,
    .quantizers = &BASE_ISA::kQuantizers,
    .coarse_head = {coarse_head::pack, coarse_head::prepare, coarse_head::bound},
    .quantize = {{int8::quantize_row, quantize_row_int8, nullptr, quantize_row_turbo_int8},
                 {int8::quantize_row, nullptr, quantize_int16, quantize_rotated}},
    .rotate = rotate,
    .rms_norm = rms_norm,
    .l2_norm = l2_norm,
    .glu = glu,
    .soft_cap = soft_cap,
    .scale_and_gate = scale_and_gate,
    .multiply = multiply,
    .axpy = axpy,
    .convolve = convolve,
    .delta_scan = delta_scan,
    .repack_iq3_s = repack_iq3_s,
    .stream_read = stream_read,
    .peak_fma = peak_fma,
};

}  // namespace pintpot::ISA
