// TurboQuant weights times a few tokens. No other type reads the rotated activations, so they have
// a layout of their own: each lane of a dot product sums one half of a block. Four blocks then take
// one conversion to float, and their scales need no broadcast.
#pragma once

#include "kernels/matmul/int8_matvec.h"
#include "kernels/quants/turbo.h"

namespace pintpot::ISA {

constexpr int kTurboColumns = 4 * kGroup;
// Biased, no level is above 225, so AVX2 does not saturate while neighbours add up to 145 at most.
constexpr uint8_t kTurboBias = kSignedDot ? 0 : 113;
constexpr float kNeighbourShare = 127.f / 144;  // and rounding may add one

// Activations for four blocks. Lane l of codes[k] is word k of the l-th 16.
struct alignas(64) TurboInt8Block {
  Bytes codes[4];
  F32x8 scales;
  I32x8 bias_sums;  // what the weights' bias adds to each lane
};
static_assert(sizeof(TurboInt8Block) <= 2 * kTurboColumns);

// The last TurboInt8Block is padded with zeros.
inline void quantize_row_turbo_int8(const float* x, int count, uint8_t* out) {
  for (TurboInt8Block* block = reinterpret_cast<TurboInt8Block*>(out); count > 0; ++block) {
    float scaled[4][kGroup], scales[8];
    for (int lane = 0; lane < 8; ++lane, count -= 16) {
      Quad words[4] = {}, most = {};
      if (count > 0) std::memcpy(words, std::exchange(x, x + 16), sizeof words);
      UNROLL for (Quad v : words) most =
          larger(most, larger(abs4(v), abs4(v + neighbours(v)) * kNeighbourShare));
      scales[lane] = largest(most) * (1.f / 127);
      const float factor = scales[lane] > 1e-30f ? 1 / scales[lane] : 0;
      UNROLL for (int k = 0; k < 4; ++k) store(scaled[k] + 4 * lane, words[k] * factor);
    }
    Bytes* const codes = block->codes;
    UNROLL for (int k = 0; k < 4; ++k) codes[k] = round_to_int8(scaled[k], 1);
    const Bytes ones = splat<Bytes>(uint8_t(1));
    block->scales = load<F32x8>(scales);
    block->bias_sums = int(kTurboBias) * (dot_int8<1>(ones, codes[0], ones, codes[1]) +
                                          dot_int8<1>(ones, codes[2], ones, codes[3]));
  }
}

// totals[token] += four blocks times that token's activations, before Q::kLevelScale
template <class Q, int kTokens>
INLINE void add_four_blocks(const uint8_t* blocks, const TurboInt8Block* const* inputs,
                            size_t index, F32x8 (&totals)[kTokens]) {
  const F32x8 a = F32x8(Q::indices(blocks, blocks + 2 * Q::kBytes));
  const F32x8 b = F32x8(Q::indices(blocks + Q::kBytes, blocks + 3 * Q::kBytes));
  const Bytes words[2] = {Bytes(SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14)),
                          Bytes(SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15))};
  Bytes w[4];
  UNROLL for (int k = 0; k < 4; ++k) {
    w[k] =
        look_up(kBiased<Q, kTurboBias>.of, bit_field(words[k % 2], k / 2 * Q::kWidth, Q::kWidth));
  }
  const F32x8 scales = widen_f16(first_words<Q::kBytes>(blocks));
  UNROLL for (int t = 0; t < kTokens; ++t) {
    const TurboInt8Block& x = inputs[t][index];
    const I32x8 sums = dot_int8<8>(w[0], x.codes[0], w[1], x.codes[1]) +
                       dot_int8<8>(w[2], x.codes[2], w[3], x.codes[3]) - x.bias_sums;
    F32x8 total = fma8(to_floats(sums), scales * x.scales, totals[t]);
    keep_in_register(total);
    totals[t] = total;
  }
}

template <class Q, int kTokens>
__attribute__((flatten)) void turbo_matvec_rows(const MatmulArgs& args, int first_row, int end_row,
                                                int first_token) {
  constexpr size_t kBytes = 4 * Q::kBytes;
  const Matrix matrix = args.matrix;
  const size_t input_blocks = matrix.columns / kTurboColumns, rest = matrix.row_bytes % kBytes;
  const TurboInt8Block* inputs[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    inputs[t] = static_cast<const TurboInt8Block*>(args.operands[first_token + t].input);
  }
  uint8_t padded[kBytes] = {};
  for (int row = first_row; row < end_row; row += 8) {
    const int rows = min(8, end_row - row);
    F32x8 results[kTokens][8];
    for (int r = 0; r < rows; ++r) {
      const uint8_t* weights = matrix.data + (row + r) * matrix.row_bytes;
      if (rest) std::memcpy(padded, weights + input_blocks * kBytes, rest);
      F32x8 totals[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) totals[t] = F32x8{};
      for (size_t index = 0; index < input_blocks; ++index, weights += kBytes) {
        prefetch_block<kBytes>(weights, kPrefetchAhead);
        add_four_blocks<Q>(weights, inputs, index, totals);
      }
      if (rest) add_four_blocks<Q>(padded, inputs, input_blocks, totals);
      UNROLL for (int t = 0; t < kTokens; ++t) results[t][r] = totals[t] * Q::kLevelScale;
    }
    for (int t = 0; t < kTokens; ++t) store_rows(args, first_token + t, row, rows, results[t]);
  }
}

template <class Q>
void turbo_matvec(const MatmulArgs& args) {
  constexpr int kTokens = 4;
  // With several passes, few enough rows at a time that later ones find them in the cache.
  const int rows = args.count > kTokens ? 16 : args.matrix.rows;
  for (int row = args.first_row; row < args.end_row; row += rows) {
    for (int token = 0; token < args.count; token += kTokens) {
      with_constant<kTokens>(args.count - token, [&]<int kCount>() {
        turbo_matvec_rows<Q, kCount>(args, row, min(row + rows, args.end_row), token);
      });
    }
  }
}

}  // namespace pintpot::ISA
