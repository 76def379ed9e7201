// Attention's products in int16, which are twice as fast as those of floats on x86.
#pragma once

#include "kernels/attention/tiles.h"

namespace pintpot::ISA {

constexpr int kInt16Depth = 8;
constexpr float kInt16Max = 32767;

// A packed query is int16 values[head size], then their scale as a float.
inline void pack_query_int16(float* query, int head_size, float scale) {
  const float factor = inverse_of(scale);
  for (int at = 0; at < head_size; at += 16) {
    const F32x8 first = load<F32x8>(query + at), second = load<F32x8>(query + at + 8);
    store(query + at / 2, to_int16(first * factor, second * factor));
  }
  query[head_size / 2] = scale;
}

// Calls take(row, n, the sum over `depth` k of a[row][k] * strip[k][n]). The strip is
// [k / 2][kVectors * kLanes] words, each with rows k and k + 1. The caller keeps sums within int32.
template <int kRows, int kVectors>
INLINE void int16_products(const uint8_t* strip, size_t depth, const uint8_t* a, size_t a_stride,
                           Prefetcher& ahead, auto take) {
  Words sums[kRows][kVectors];
  UNROLL for (auto& row : sums) UNROLL for (Words& sum : row) sum = Words{};
  const uint8_t* end = a + 2 * depth;
  do {
    ahead.advance();
    UNROLL for (int pair = 0; pair < kInt16Depth / 2; ++pair) {
      Words b[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        b[v] = load<Words>(strip + sizeof(Words) * (pair * kVectors + v));
        keep_in_register(b[v]);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words factors = broadcast_word(a + r * a_stride + 4 * pair);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = add_dot_int16(sums[r][v], factors, b[v]);
        }
      }
    }
    a += 2 * kInt16Depth;
    strip += kInt16Depth / 2 * kVectors * sizeof(Words);
  } while (a < end);
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      take(r, v * kLanes, __builtin_convertvector(Ints(sums[r][v]), Floats));
    }
  }
}

// sums = sums * rescales + row_scales * (weights times the strip), row by row.
template <int kRows, int kVectors>
__attribute__((noinline)) void sum_values_int16(const uint8_t* strip, size_t head_size,
                                                size_t tokens, const uint8_t* weights,
                                                const float* row_scales, const float* rescales,
                                                float* __restrict sums, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  int16_products<kRows, kVectors>(strip, tokens, weights, 2 * kPageTokens, ahead,
                                  [&](int r, int n, Floats sum) INLINED {
                                    float* at = sums + r * head_size + n;
                                    const Floats earlier = load<Floats>(at) * rescales[r];
                                    store(at, fma(sum, splat<Floats>(row_scales[r]), earlier));
                                  });
  prefetcher = ahead;
}

}  // namespace pintpot::ISA
