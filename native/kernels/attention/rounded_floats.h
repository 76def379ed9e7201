// Prefill on the f16 codec, on x86. Each page is rounded to int16 for all of a task's query rows,
// which errs about as much as float16 did in storing it.
//
// Every key and value has its own scale, so no result depends on the tokens that follow.
#pragma once

#include "kernels/attention/int16_products.h"

namespace pintpot::ISA::rounded {

// A strip's vectors. The more there are, the fewer loads each product needs.
constexpr int kVectors = kLanes / 4;
// By Cauchy-Schwarz, no sum leaves int32: 32,000 x 64,000, and 32,700 x sqrt(64) x 8,191.
constexpr float kKeyNorm = 32000, kQueryNorm = 64000, kWeightNorm = 32700, kLargestValue = 8191;

inline void pack_query(float* query, int head_size) {
  const float norm = __builtin_sqrtf(dot(query, query, head_size));
  pack_query_int16(query, head_size,
                   max(largest_of(query, head_size) / kInt16Max, norm / kQueryNorm));
}

// Each lane's two products, rounded, as the halves of a word.
INLINE Words round_pair(Floats low, Floats low_factor, Floats high, Floats high_factor) {
  const Floats magic = splat<Floats>(0x1.8p23f);  // leaves the nearest integer in the low bits
  return (Words(fma(low, low_factor, magic)) & 0xffff) | Words(fma(high, high_factor, magic)) << 16;
}

template <int kRows>
__attribute__((noinline)) void score_strip(const uint8_t* strip, size_t head_size,
                                           const Floats* key_scales, const float* queries,
                                           float* __restrict scores, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  int16_products<kRows, kVectors>(strip, head_size, reinterpret_cast<const uint8_t*>(queries),
                                  4 * head_size, ahead, [&](int r, int n, Floats sum) INLINED {
                                    const float scale = queries[r * head_size + head_size / 2];
                                    store(scores + r * kPageTokens + n,
                                          sum * key_scales[n / kLanes] * scale);
                                  });
  prefetcher = ahead;
}

inline void score_keys(const BlockPass& pass, const float* queries, float* scores) {
  const size_t size = pass.head_size;
  Prefetcher ahead(pass, kInt16Depth, kVectors);
  for (int n = 0; n < pass.tokens; n += kVectors * kLanes) {
    const uint8_t* const first = pass.block + F16::kBytes * element(size, 0, n);
    auto key = [&](size_t k, int v) INLINED {
      return F16::read(first + F16::kBytes * (strip_element(size, v) + k * kPanel));
    };
    Floats squares[kVectors] = {}, scales[kVectors], factors[kVectors];
    for (size_t k = 0; k < size; ++k) {
      UNROLL for (int v = 0; v < kVectors; ++v) squares[v] = fma(key(k, v), key(k, v), squares[v]);
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = sqrt(squares[v]) / kKeyNorm;
      factors[v] = scales[v] > 1e-20f ? 1 / scales[v] : 0;
    }
    Words* out = reinterpret_cast<Words*>(pass.scratch);
    for (size_t k = 0; k < size; k += 2) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        *out++ = round_pair(key(k, v), factors[v], key(k + 1, v), factors[v]);
      }
    }
    for_row_tiles(pass.rows, [&]<int kRows>(size_t row) {
      score_strip<kRows>(pass.scratch, size, scales, queries + row * size,
                         scores + row * kPageTokens + n, ahead);
    });
  }
}

// out = each row's weights times the values' scales, as int16 under that row's scale.
inline void round_weights(const float* weights, int rows, const float* value_scales, uint8_t* out,
                          float* row_scales) {
  for (int row = 0; row < rows; ++row, weights += kPageTokens, out += 2 * kPageTokens) {
    Floats scaled[kPageTokens / kLanes], squares = {};
    UNROLL for (int i = 0; i < kPageTokens / kLanes; ++i) {
      scaled[i] = load<Floats>(weights + i * kLanes) * load<Floats>(value_scales + i * kLanes);
      squares = fma(scaled[i], scaled[i], squares);
    }
    const float scale = row_scales[row] = __builtin_sqrtf(sum(squares)) * (1 / kWeightNorm);
    const float factor = scale > 1e-22f ? 1 / scale : 0;  // below that, squares have underflowed
    UNROLL for (int i = 0; i < kPageTokens / kLanes; i += 2) {
      store(out + 2 * i * kLanes, pack_int16(scaled[i] * factor, scaled[i + 1] * factor));
    }
  }
}

inline void sum_values(const BlockPass& pass, const float* weights, const float* rescales,
                       float* sums) {
  const size_t size = pass.head_size;
  const size_t tokens = (pass.tokens + kInt16Depth - 1) / kInt16Depth * kInt16Depth;
  auto value = [&](size_t token, size_t n) INLINED {
    return F16::read(pass.block + F16::kBytes * element(kPageTokens, token, n));
  };
  float scales[kPageTokens] = {}, factors[kPageTokens] = {};
  for (int token = 0; token < pass.tokens; ++token) {
    Floats low = {}, high = {};
    for (size_t n = 0; n < size; n += 2 * kLanes) {
      low = max(low, abs(value(token, n))), high = max(high, abs(value(token, n + kLanes)));
    }
    scales[token] = reduce_max(max(low, high)) * (1 / kLargestValue);
    factors[token] = inverse_of(scales[token]);
  }
  uint8_t* const int16_weights = pass.scratch + strip_bytes(size) + scales_bytes(size);
  float* row_scales = reinterpret_cast<float*>(int16_weights + size_t(pass.rows) * 2 * kPageTokens);
  round_weights(weights, pass.rows, scales, int16_weights, row_scales);

  Prefetcher ahead(pass, kInt16Depth, kVectors);
  auto add_strip = [&]<int kWidth>(size_t n) {
    Words* out = reinterpret_cast<Words*>(pass.scratch);
    for (size_t t = 0; t < tokens; t += 2) {
      UNROLL for (int v = 0; v < kWidth; ++v) {
        *out++ = round_pair(value(t, n + v * kLanes), splat<Floats>(factors[t]),
                            value(t + 1, n + v * kLanes), splat<Floats>(factors[t + 1]));
      }
    }
    for_row_tiles(pass.rows, [&]<int kRows>(size_t row) {
      sum_values_int16<kRows, kWidth>(pass.scratch, size, tokens,
                                      int16_weights + row * 2 * kPageTokens, row_scales + row,
                                      rescales + row, sums + row * size + n, ahead);
    });
  };
  size_t n = 0;
  for (; n + kVectors * kLanes <= size; n += kVectors * kLanes) {
    add_strip.template operator()<kVectors>(n);
  }
  if (n < size) add_strip.template operator()<kStripVectors>(n);
}

}  // namespace pintpot::ISA::rounded
