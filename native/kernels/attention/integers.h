// Attention on an integer codec. A strip of the page is unpacked once, for all the query rows.
//
// Where int16 products are twice as fast as those of floats, the levels are multiplied as they are,
// by queries and weights that have 16 bits each, and the scales are applied to the exact sums.
#pragma once

#include "kernels/attention/tiles.h"
#include "kernels/kv_codecs/integers.h"
#ifdef PINTPOT_INT16_GEMM
#include "kernels/attention/int16_products.h"
#endif

namespace pintpot::ISA {

// Calls take(row pair, its panel, k) for the first `k_end` rows of the strip at column
// n.
template <class Codec>
INLINE void for_pairs(const uint8_t* block, size_t depth, size_t k_end, size_t n, auto take) {
  constexpr int kBytes = IntegerBlock<Codec>::kRowPairBytes;
  UNROLL for (int panel = 0; panel < kStrip / kPanel; ++panel) {
    const uint8_t* pair = block + element(depth, 0, n + panel * kPanel) / kRowPair * kBytes;
    _Pragma("GCC unroll 4") for (size_t k = 0; k < k_end; k += 2, pair += kBytes) {
      take(pair, panel, k);
    }
  }
}

INLINE float* scales_in(const BlockPass& pass) {
  return reinterpret_cast<float*>(pass.scratch + strip_bytes(pass.head_size));
}

#ifdef PINTPOT_INT16_GEMM

// out[k / 2][kStrip] words, each the int16 levels of rows k and k + 1.
template <class Codec>
void unpack_int16(const uint8_t* block, size_t depth, size_t k_end, size_t n, uint8_t* out) {
  for_pairs<Codec>(block, depth, k_end, n, [&](const uint8_t* pair, int panel, size_t k) INLINED {
    uint8_t* words = out + 2 * k * kStrip + 4 * kPanel * panel;
    if constexpr (Codec::kInRows) {
      pair_rows(pair, words);
    } else {
      const U16x16 levels = U16x16(IntegerBlock<Codec>::read_levels(pair));
      store(words, I16x16(levels << 8) >> 8);
      store(words + 32, I16x16(levels) >> 8);
    }
  });
}

// With groups of up to 128 levels of 8 bits, no sum can overflow.
template <int kRows>
__attribute__((noinline)) void score_int16(const uint8_t* strip, size_t head_size, size_t group,
                                           const float* scales, const float* queries, float* scores,
                                           Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  Floats totals[kRows][kStripVectors];
  UNROLL for (auto& row : totals) UNROLL for (Floats& total : row) total = Floats{};
  for (size_t k = 0; k < head_size; k += group, scales += kPageTokens) {
    keep_in_memory(totals);
    int16_products<kRows, kStripVectors>(
        strip + 2 * k * kStrip, group, reinterpret_cast<const uint8_t*>(queries) + 2 * k,
        4 * head_size, ahead, [&](int r, int n, Floats sum) INLINED {
          Floats& total = totals[r][n / kLanes];
          total = fma(sum, load<Floats>(scales + n), total);
        });
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    const float scale = queries[r * head_size + head_size / 2];
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      store(scores + r * kPageTokens + v * kLanes, totals[r][v] * scale);
    }
  }
  prefetcher = ahead;
}

// Scales each row's weights so that, times any group's scales, they fit an int16.
inline void scale_to_int16(float* weights, int rows, const float* scales, int groups,
                           float* row_scales) {
  Floats largest[kPageTokens / kLanes] = {};
  for (int g = 0; g < groups; ++g, scales += kPageTokens) {
    UNROLL for (int i = 0; i < kPageTokens / kLanes; ++i) {
      largest[i] = max(largest[i], abs(load<Floats>(scales + i * kLanes)));
    }
  }
  for (int row = 0; row < rows; ++row, weights += kPageTokens) {
    Floats peak = {};
    UNROLL for (int i = 0; i < kPageTokens / kLanes; ++i) {
      peak = max(peak, load<Floats>(weights + i * kLanes) * largest[i]);
    }
    row_scales[row] = reduce_max(peak) / kInt16Max;
    const float factor = inverse_of(row_scales[row]);
    UNROLL for (int t = 0; t < kPageTokens; t += kLanes) {
      store(weights + t, load<Floats>(weights + t) * factor);
    }
  }
}

inline void quantize_weights(const float* weights, int rows, const float* scales, uint8_t* out) {
  F32x8 by[kPageTokens / 8];
  UNROLL for (int i = 0; i < kPageTokens / 8; ++i) by[i] = load<F32x8>(scales + 8 * i);
  for (int row = 0; row < rows; ++row, weights += kPageTokens, out += 2 * kPageTokens) {
    auto scaled = [&](int i) { return load<F32x8>(weights + 8 * i) * by[i]; };
    UNROLL for (int i = 0; i < kPageTokens / 8; i += 2) {
      store(out + 16 * i, to_int16(scaled(i), scaled(i + 1)));
    }
  }
}

inline void pack_query_for_integers(float* query, int head_size, Path) {
  pack_query_int16(query, head_size, largest_of(query, head_size) / kInt16Max);
}

template <class Codec>
void score_integer_keys(const BlockPass& pass, const float* queries, float* scores) {
  const size_t size = pass.head_size;
  float* scales = scales_in(pass);
  IntegerBlock<Codec>::read_scales(pass.block, size, pass.tokens, scales);
  Prefetcher ahead(pass, kInt16Depth);
  for (int n = 0; n < pass.tokens; n += kStrip) {
    unpack_int16<Codec>(pass.block, size, size, n, pass.scratch);
    for_row_tiles(pass.rows, [&]<int kRows>(size_t row) {
      score_int16<kRows>(pass.scratch, size, Codec::group(size), scales + n, queries + row * size,
                         scores + row * kPageTokens + n, ahead);
    });
  }
}

template <class Codec>
void sum_integer_values(const BlockPass& pass, float* weights, const float* rescales, float* sums) {
  const size_t size = pass.head_size, group = Codec::group(size);
  const size_t tokens = (pass.tokens + kInt16Depth - 1) / kInt16Depth * kInt16Depth;
  float* scales = scales_in(pass);
  uint8_t* int16_weights = pass.scratch + strip_bytes(size) + scales_bytes(size);
  float* row_scales = reinterpret_cast<float*>(int16_weights + size_t(pass.rows) * 2 * kPageTokens);
  IntegerBlock<Codec>::read_scales(pass.block, size, pass.tokens, scales);
  scale_to_int16(weights, pass.rows, scales, size / group, row_scales);
  Prefetcher ahead(pass, kInt16Depth);
  for (size_t first = 0; first < size; first += group, scales += kPageTokens) {
    quantize_weights(weights, pass.rows, scales, int16_weights);
    for (size_t n = first; n < first + group; n += kStrip) {
      unpack_int16<Codec>(pass.block, kPageTokens, tokens, n, pass.scratch);
      for_row_tiles(pass.rows, [&]<int kRows>(size_t row) {
        sum_values_int16<kRows, kStripVectors>(
            pass.scratch, size, tokens, int16_weights + row * 2 * kPageTokens, row_scales + row,
            rescales + row, sums + row * size + n, ahead);
      });
    }
  }
}

#else

inline void pack_query_for_integers(float*, int, Path) {}

template <class Codec, Side kSide>
void multiply_integers(const BlockPass& pass, const float* a, const float* rescales, float* out) {
  const size_t size = pass.head_size, group = Codec::group(size), tokens = pass.tokens;
  const size_t depth = kSide == kKeys ? size : kPageTokens, k_end = kSide == kKeys ? size : tokens;
  float* scales = scales_in(pass);
  IntegerBlock<Codec>::read_scales(pass.block, size, tokens, scales);
  const int group_shift = __builtin_ctz(group);
  Prefetcher ahead = float_prefetcher(pass);
  for (size_t n = 0; n < (kSide == kKeys ? tokens : size); n += kStrip) {
    for_pairs<Codec>(pass.block, depth, k_end, n, [&](const uint8_t* pair, int, size_t k) INLINED {
      const Bytes levels = IntegerBlock<Codec>::read_levels(pair);
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&levels);
      UNROLL for (int at = 0; at < kRowPair; at += kLanes) {
        const Ints raised = Ints(load<Words>(bytes + at % 8 * 4) << (24 - at / 8 * 8));
        const Floats level =
            Codec::kInRows ? load_int8(bytes + at) : __builtin_convertvector(raised >> 24, Floats);
        const float* by = scales + ((kSide == kKeys ? k : n) >> group_shift) * kPageTokens;
        const Floats scale = kSide == kKeys ? load<Floats>(by + n + at % kPanel)
                                            : splat<Floats>(by[k + at / kPanel]);
        store(pass.scratch + 4 * (k * kPanel + at), level * scale);
      }
    });
    multiply_floats<F32, kSide>(pass, pass.scratch, n, a, rescales, out, ahead);
  }
}

template <class Codec>
void score_integer_keys(const BlockPass& pass, const float* queries, float* scores) {
  multiply_integers<Codec, kKeys>(pass, queries, nullptr, scores);
}

template <class Codec>
void sum_integer_values(const BlockPass& pass, float* weights, const float* rescales, float* sums) {
  multiply_integers<Codec, kValues>(pass, weights, rescales, sums);
}

#endif

}  // namespace pintpot::ISA
