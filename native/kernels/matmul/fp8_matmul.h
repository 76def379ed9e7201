// FP8 weights times float32 activations, or through the int16 GEMM where there is one.
#pragma once

#include <utility>

#include "kernels/quants/fp8.h"
#ifdef PINTPOT_WIDE_GEMM
#include "kernels/matmul/int16_gemm.h"
#endif

namespace pintpot::ISA {

template <int kRows, int kTokens>
void fp8_tile(const Product& product, int row, int token) {
  const Matrix matrix = product.matrix;
  const size_t stride = matrix.row_bytes;
  const uint8_t* const weights = matrix.data + row * stride;
  const float *inputs[kTokens], *scales[kRows];
  UNROLL for (int t = 0; t < kTokens; ++t) inputs[t] =
      (const float*)product.operands[token + t].input;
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
      deliver(product, token + t, row + r, sum(totals[r][t]) * 256);
    }
  }
}

inline void fp8_matvec(const Product& product) {
  constexpr int kRows = 4, kTokensInCache = 24;
  for (int first = 0; first < product.count; first += kTokensInCache) {
    const int end = min(first + kTokensInCache, product.count);
    for (int row = product.first_row; row < product.end_row;) {
      const bool whole = row + kRows <= product.end_row;
      for (int token = first; token < end; token += 4) {
        with_constant<4>(end - token, [&]<int kCount>() {
          if (!whole) return fp8_tile<1, kCount>(product, row, token);
          constexpr int kAtOnce = kCount > 2 ? 2 : kRows;  // as registers allow
          for (int r = 0; r < kRows; r += kAtOnce)
            fp8_tile<kAtOnce, kCount>(product, row + r, token);
        });
      }
      row += whole ? kRows : 1;
    }
  }
}

#ifdef PINTPOT_WIDE_GEMM
// A scale says little about the size of its weights, so each row's unit comes from its floats.
inline void unpack_fp8_rows(const Matrix& matrix, int first_row, int rows, const Unpacked& to) {
  float* const work = to.work;
  for (int r = 0; r < rows; ++r) {
    Floats squares[2] = {}, peaks = {};
    read_fp8_row(matrix, first_row + r, [&](int at, Floats w) INLINED {
      store(work + at, w);
      squares[0] = std::exchange(squares[1], fma(w, w, squares[0]));  // two chains of sums
      peaks = max(peaks, abs(w));
    });
    const float length = __builtin_sqrtf(sum(squares[0] + squares[1]));
    const float unit = to.units[r] = max(highest(peaks) / kWeightPeak, length / kWeightLength);
    const float factor = unit > 1e-20f ? 1 / unit : 0;
    U32x8 crossing = {};
    uint8_t* out = to.codes + 64 * r;
    for (int at = 0, end = matrix.columns; at < end; at += kGroup, out += 64 * kTileRows) {
      const U16x16 first = round_to_shorts(work + at, factor);
      const U16x16 second = round_to_shorts(work + at + 8, factor);
      store(out, first);
      store(out + 32, second);
      if constexpr (!kFusedDot) crossing += dot_shorts(first, second);
    }
    to.crossings[r] = sum8(crossing);
  }
}

inline void fp8_gemm(const Product& product) { multiply_unpacked(product, unpack_fp8_rows); }
constexpr Input kFp8GemmInput = kRounded;
#else
constexpr auto fp8_gemm = fp8_matvec;
constexpr Input kFp8GemmInput = kFloats;
#endif

}  // namespace pintpot::ISA
