// FP8 weights times float32 activations, or through the int16 GEMM where there is one.
#pragma once

#include <utility>

#include "kernels/quants/fp8.h"
#ifdef PINTPOT_INT16_GEMM
#include "kernels/matmul/int16_gemm.h"
#endif

namespace pintpot::ISA {

template <int kRows, int kTokens>
void fp8_tile(const MatmulArgs& args, int row, int token) {
  const Matrix matrix = args.matrix;
  const size_t stride = matrix.row_bytes;
  const uint8_t* const weights = matrix.data + row * stride;
  const float *inputs[kTokens], *scales[kRows];
  UNROLL for (int t = 0; t < kTokens; ++t) inputs[t] = (const float*)args.operands[token + t].input;
  UNROLL for (int r = 0; r < kRows; ++r) scales[r] = matrix.blocks.of_row(row + r);

  Floats totals[kRows][kTokens] = {};
  for (size_t at = 0, block = 0; at < stride; ++block) {
    Floats sums[kRows][kTokens] = {};
    const size_t end = min<size_t>(at + matrix.blocks.columns, stride);
    do {
      // The next tile, in the order of its bytes.
      prefetch(weights, (stride + at) * kRows + kPrefetchAhead);
      UNROLL for (int r = 0; r < kRows; ++r) {
        read_fp8(weights + r * stride + at, [&](int i, Floats w) INLINED {
          UNROLL for (int t = 0; t < kTokens; ++t) {
            sums[r][t] = fma(w, load<Floats>(inputs[t] + at + i), sums[r][t]);
          }
        });
      }
    } while ((at += 16) < end);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int t = 0; t < kTokens; ++t) {
        totals[r][t] = fma(sums[r][t], splat<Floats>(scales[r][block]), totals[r][t]);
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int t = 0; t < kTokens; ++t) {
      store_result(args, token + t, row + r, sum(totals[r][t]) * 256);
    }
  }
}

inline void fp8_matvec(const MatmulArgs& args) {
  constexpr int kRows = 4, kTokensInCache = 24;
  for (int first = 0; first < args.count; first += kTokensInCache) {
    const int end = min(first + kTokensInCache, args.count);
    for (int row = args.first_row; row < args.end_row;) {
      const bool whole = row + kRows <= args.end_row;
      for (int token = first; token < end; token += 4) {
        with_constant<4>(end - token, [&]<int kCount>() {
          if (!whole) return fp8_tile<1, kCount>(args, row, token);
          constexpr int kAtOnce = kCount > 2 ? 2 : kRows;  // as registers allow
          for (int r = 0; r < kRows; r += kAtOnce) fp8_tile<kAtOnce, kCount>(args, row + r, token);
        });
      }
      row += whole ? kRows : 1;
    }
  }
}

#ifdef PINTPOT_INT16_GEMM
namespace int16 {
// Block scales say little about the size of the weights, so a row's scale comes from its floats.
inline void unpack_fp8_rows(const Matrix& matrix, int first_row, int rows, const UnpackedTile& to) {
  float* const work = to.work;
  for (int r = 0; r < rows; ++r) {
    Floats squares[2] = {}, peaks = {};
    read_fp8_row(matrix, first_row + r, [&](int at, Floats w) INLINED {
      store(work + at, w);
      squares[0] = std::exchange(squares[1], fma(w, w, squares[0]));  // two chains of sums
      peaks = max(peaks, abs(w));
    });
    const float norm = __builtin_sqrtf(sum(squares[0] + squares[1]));
    const float scale = to.row_scales[r] = max(reduce_max(peaks) / kMaxWeight, norm / kWeightNorm);
    const float factor = scale > 1e-20f ? 1 / scale : 0;
    U32x8 correction = {};
    uint8_t* out = to.codes + 64 * r;
    for (int at = 0, end = matrix.columns; at < end; at += kGroup, out += 64 * kTileRows) {
      const U16x16 first = round_to_int16(work + at, factor);
      const U16x16 second = round_to_int16(work + at + 8, factor);
      store(out, first);
      store(out + 32, second);
      if constexpr (!kFusedDot) correction += dot_int16(first, second);
    }
    to.corrections[r] = sum8(correction);
  }
}

inline void fp8_gemm(const MatmulArgs& args) { multiply_unpacked(args, unpack_fp8_rows); }
}  // namespace int16

using int16::fp8_gemm;
constexpr InputFormat kFp8GemmInput = kInt16;
#else
constexpr auto fp8_gemm = fp8_matvec;
constexpr InputFormat kFp8GemmInput = kFloats;
#endif

}  // namespace pintpot::ISA
