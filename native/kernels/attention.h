// Flash attention over one page: scores, the running softmax, then the weighted values.
// Every query row that shares the KV head meets the page while it is in the cache.
#pragma once

#include "kernels/codec_table.h"
#include "kernels/codecs.h"
#include "kernels/elementwise.h"

namespace pintpot::ISA {

constexpr int kAttentionRows = 6, kAttentionVectors = 2;

// out[row][n] = (for values, out[row][n] * rescale[row] +) the sum over k of a[row][k] * B[k][n]
template <class Codec, Side kSide, int kRows>
__attribute__((flatten)) void page_product(const typename Codec::template Reader<kSide>& reader,
                                           const uint8_t* block, size_t head_size, size_t tokens,
                                           const float* a, const float* rescale, float* out) {
  constexpr bool kScoring = kSide == kKeys;
  const size_t depth = kScoring ? head_size : kPageTokens;
  const size_t out_stride = kScoring ? kPageTokens : head_size;
  const size_t k_end = kScoring ? head_size : tokens, n_end = kScoring ? tokens : head_size;

  for (size_t n = 0; n < n_end; n += kAttentionVectors * kLanes) {
    Floats sums[kRows][kAttentionVectors] = {};
    const uint8_t* panels[kAttentionVectors];
    UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
      panels[v] = block + Codec::kElementBytes * element(depth, 0, n + v * kLanes);
      if constexpr (!kScoring) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][v] = load<Floats>(out + r * out_stride + n + v * kLanes) * rescale[r];
        }
      }
    }
    for (size_t k = 0; k < k_end; ++k) {
      const size_t at = k * kPanel * Codec::kElementBytes;
      Floats b[kAttentionVectors];
      UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
        b[v] = reader.read(panels[v] + at, k, n + v * kLanes);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats factor = splat<Floats>(a[r * depth + k]);
        UNROLL for (int v = 0; v < kAttentionVectors; ++v) sums[r][v] =
            fma(factor, b[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
        store(out + r * out_stride + n + v * kLanes, sums[r][v]);
      }
    }
  }
}

INLINE void for_row_tiles(int rows, auto run) {
  for (int row = 0; row < rows;) {
    const int left = rows - row;
    // Under four rows cannot hide the latency of the additions: 8 goes as 4 and 4, not 6 and 2.
    const int count =
        left > kAttentionRows && left < kAttentionRows + 4 ? 4 : min(left, kAttentionRows);
    with_constant<kAttentionRows>(count, [&]<int kRows>() { run.template operator()<kRows>(row); });
    row += count;
  }
}

template <class Codec>
void score(const uint8_t* block, int head_size, int tokens, const float* queries, int rows,
           float* scores) {
  const typename Codec::template Reader<kKeys> reader(block, head_size);
  for_row_tiles(rows, [&]<int kRows>(size_t row) {
    page_product<Codec, kKeys, kRows>(reader, block, head_size, tokens, queries + row * head_size,
                                      nullptr, scores + row * kPageTokens);
  });
}

template <class Codec>
void mix(const uint8_t* block, int head_size, int tokens, const float* weights,
         const float* rescale, int rows, float* sums) {
  const typename Codec::template Reader<kValues> reader(block, head_size);
  for_row_tiles(rows, [&]<int kRows>(size_t row) {
    page_product<Codec, kValues, kRows>(reader, block, head_size, tokens,
                                        weights + row * kPageTokens, rescale + row,
                                        sums + row * head_size);
  });
}

inline float fold_scores(float* scores, int visible, Softmax& softmax) {
  for (int t = max(visible, 0); t < kPageTokens; ++t) scores[t] = -__builtin_inff();
  Floats peak = splat<Floats>(softmax.highest);
  UNROLL for (int t = 0; t < kPageTokens; t += kLanes) peak = max(peak, load<Floats>(scores + t));
  const float top = highest(peak);
  Floats total = {};
  UNROLL for (int t = 0; t < kPageTokens; t += kLanes) {
    const Floats weights = exp2(load<Floats>(scores + t) - top);
    store(scores + t, weights);
    total += weights;
  }
  const float rescale = exp2(splat<Floats>(softmax.highest - top))[0];
  softmax = {top, softmax.total * rescale + sum(total)};
  return rescale;
}

}  // namespace pintpot::ISA
