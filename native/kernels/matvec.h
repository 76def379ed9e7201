// Quantised weights times a few tokens, straight from the stored blocks, on int8 activations.
#pragma once

#include "kernels/quants.h"
#include "kernels/tiles.h"

namespace pintpot::ISA {

// One token's activations, with a scale for each 32. Scales, and the sums that meet the weights'
// offsets, are listed both by 32 and by 16, to line up with either run of weight scales.
//
//   int8 codes[n] | float scales[n/32] | sums[n/32] | scales[n/16] | sums[n/16]
template <int kRun>
constexpr size_t scales_at(int count) {
  return count + (kRun == 32 ? 0 : count / 4);
}

template <int kRun>
constexpr size_t sums_at(int count) {
  return scales_at<kRun>(count) + 4 * count / kRun;
}

INLINE float largest_in_group(const float* x) {
  Floats largest = abs(load<Floats>(x));
  UNROLL for (int i = kLanes; i < kGroup; i += kLanes) {
    largest = max(largest, abs(load<Floats>(x + i)));
  }
  return highest(largest);
}

inline void quantize_to_bytes(const float* x, int count, uint8_t* out) {
  auto floats = [&](size_t at) { return reinterpret_cast<float*>(out + at); };
  for (int g = 0; g < count / kGroup; ++g, x += kGroup) {
    const float scale = largest_in_group(x) / 127;
    const Bytes codes = round_to_bytes(x, scale > 1e-30f ? 1 / scale : 0);
    const I32x8 sums = dot_bytes<false>(splat<Bytes>(uint8_t(1)), codes);
    const int halves[2] = {sums[0] + sums[1] + sums[2] + sums[3],
                           sums[4] + sums[5] + sums[6] + sums[7]};
    store(out + kGroup * g, codes);
    floats(scales_at<32>(count))[g] = scale;
    floats(sums_at<32>(count))[g] = scale * (halves[0] + halves[1]);
    for (int h = 0; h < 2; ++h) {
      floats(scales_at<16>(count))[2 * g + h] = scale;
      floats(sums_at<16>(count))[2 * g + h] = scale * halves[h];
    }
  }
}

template <class Q, int kTokens>
__attribute__((flatten)) void matvec_rows(const Product& product, int first_row, int end_row,
                                          int first_token) {
  constexpr int kChains = Q::kScales > 1 ? 2 : 1;  // to hide the latency of the additions
  const Matrix matrix = product.matrix;
  const uint8_t* inputs[kTokens];
  for (int t = 0; t < kTokens; ++t) {
    inputs[t] = static_cast<const uint8_t*>(product.operands[first_token + t].input);
  }

  for (int row = first_row; row < end_row; ++row) {
    const uint8_t* block = matrix.data + row * matrix.row_bytes;
    F32x8 totals[kTokens][kChains] = {};
    float small_offsets[kTokens] = {};
    size_t scales = scales_at<Q::kRun>(matrix.columns), sums = sums_at<Q::kRun>(matrix.columns);

    for (size_t at = 0; at < size_t(matrix.columns); at += Q::kWeights, block += Q::kBytes) {
      prefetch_block<Q::kBytes>(block, kPrefetchAhead);
      float scale[Q::kScales], offset[Q::kScales];
      alignas(32) float factors[kTokens][Q::kScales];
      Q::scales(block, scale, offset);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        if constexpr (Q::kScales == 1) {
          factors[t][0] = scale[0] * load<float>(inputs[t] + scales);
          if constexpr (Q::kHasOffset)
            small_offsets[t] += offset[0] * load<float>(inputs[t] + sums);
        } else {
          UNROLL for (int i = 0; i < Q::kScales; i += 8) {
            store(factors[t] + i, load<F32x8>(scale + i) * load<F32x8>(inputs[t] + scales + 4 * i));
            if constexpr (Q::kHasOffset) {
              F32x8& total = totals[t][i / 8];
              total = fma8(load<F32x8>(offset + i), load<F32x8>(inputs[t] + sums + 4 * i), total);
            }
          }
        }
      }
      if constexpr (Q::kScales > 1) keep_in_memory(factors);
      scales += 4 * Q::kScales;
      sums += 4 * Q::kScales;

      Q::codes(block, matrix.codebook, [&](int i, Bytes codes) {
        UNROLL for (int t = 0; t < kTokens; ++t) {
          const Bytes x = load<Bytes>(inputs[t] + at + kGroup * i);
          const F32x8 factor =
              Q::kRun == 32 ? splat<F32x8>(factors[t][i]) : four_of_each(factors[t] + 2 * i);
          F32x8& total = totals[t][i % kChains];
          total = fma8(to_floats(dot_bytes<!Q::kHasOffset>(codes, x)), factor, total);
        }
      });
    }

    UNROLL for (int t = 0; t < kTokens; ++t) {
      if constexpr (kChains == 2) totals[t][0] += totals[t][1];
      deliver(product, first_token + t, row, sum8(totals[t][0]) + small_offsets[t]);
    }
  }
}

template <class Q>
void matvec(const Product& product) {
  constexpr int kTokens = 4;
  // With several passes, few enough rows at a time that later ones find them in the cache.
  const int rows = product.count > kTokens ? kRowGrain : product.matrix.rows;
  for (int row = product.first_row; row < product.end_row; row += rows) {
    for (int token = 0; token < product.count; token += kTokens) {
      with_constant<kTokens>(product.count - token, [&]<int kCount>() {
        matvec_rows<Q, kCount>(product, row, min(row + rows, product.end_row), token);
      });
    }
  }
}

}  // namespace pintpot::ISA
