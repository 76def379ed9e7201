// Quantised weights times many tokens, on x86.
//
// Each row of weights is unpacked once to int16 with its scales and offsets multiplied in, and each
// token is rounded to int16, both with one unit for the whole row. The inner loop is then only
// multiply and add, the same for every type. Signed int8 would need three multiplier slots for 32
// products and a conversion to float for each group; int16 needs two.
//
// A token's unit is its length over 32,000. That is several times finer than int8 with a scale for
// each 32, until one value is thousands of times the rest: then the rest are rounded more coarsely.
//
// The units bound the rows' lengths, so by Cauchy-Schwarz no dot product leaves int32. Sums of
// integers are exact, so a token's result does not depend on the tile that it falls in.
#pragma once

#include "kernels/matvec.h"

namespace pintpot::ISA {

constexpr float kTokenLength = 32000, kWeightLength = 64000;
// The largest weight: twice this must fit an int16 too, for the scale of a type with offsets.
constexpr float kWeightPeak = 16000;
constexpr int kTileRows = 6, kTileTokens = 2;
// Columns at a time: a tile of weights stays in L1 while the tokens stream past it.
constexpr int kTileColumns = 1024;
// Tokens at a time: they stay in L2, beside the panel of unpacked weights.
constexpr int kBlockTokens = 32;

// int16 codes[count] | float unit. Each group is in the same shuffled order as the weights'.
inline void quantize_to_shorts(const float* x, int count, uint8_t* out) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
  }
  const float unit = __builtin_sqrtf(sum(squares)) / kTokenLength;
  // Below this the squares have underflowed, and the length means nothing.
  const float factor = unit > 1e-20f ? 1 / unit : 0;
  for (int i = 0; i < count; i += kGroup) {
    store(out + 2 * i, round_to_shorts(x + i, factor));
    store(out + 2 * i + 32, round_to_shorts(x + i + 8, factor));
  }
  store(out + 2 * count, unit);
}

// Writes the row as int16, and returns its unit. `work` has room for two floats for each scale.
template <class Q>
__attribute__((flatten)) float unpack_row(const Matrix& matrix, int row, float* work,
                                          uint8_t* out) {
  const uint8_t* const first = matrix.data + row * matrix.row_bytes;
  const int blocks = matrix.columns / Q::kWeights, runs = (blocks * Q::kScales + 7) / 8 * 8;
  const int8_t* const codebook = matrix.codebook;
  float *const scales = work, *const offsets = work + runs;
  store(scales + runs - 8, F32x8{});
  store(offsets + runs - 8, F32x8{});
  for (int b = 0; b < blocks; ++b) {
    Q::scales(first + b * Q::kBytes, scales + b * Q::kScales, offsets + b * Q::kScales);
  }

  constexpr float kCodeLimit = 1 << Q::kCodeBits;
  F32x8 squares = {}, peaks = {};
  for (int i = 0; i < runs; i += 8) {
    const F32x8 offset = Q::kHasOffset ? load<F32x8>(offsets + i) : F32x8{};
    const F32x8 peak = max(abs8(offset), abs8(offset + load<F32x8>(scales + i) * kCodeLimit));
    squares = fma8(peak, peak, squares);
    peaks = max(peaks, peak);
  }
  const float unit =
      max(highest8(peaks) / kWeightPeak, __builtin_sqrtf(sum8(squares) * Q::kRun) / kWeightLength);
  const float factor = unit > 1e-20f ? 1 / unit : 0;
  // Two equal int16 in place of each float: a pair broadcasts with a plain load.
  auto to_pairs = [](float* at, float by) {
    const U32x8 whole = round8(load<F32x8>(at) * by);
    store(at, (whole & 0xffff) | whole << 16);
  };
  for (int i = 0; i < runs; i += 8) {
    to_pairs(scales + i, factor * kCodeLimit);
    if (Q::kHasOffset) to_pairs(offsets + i, factor);
  }

  const size_t next_tile = kTileRows * matrix.row_bytes;
  for (int b = 0; b < blocks; ++b) {
    prefetch_block<Q::kBytes>(first + b * Q::kBytes, next_tile);
    Q::codes(first + b * Q::kBytes, codebook, [&](int i, Bytes codes) {
      const size_t group = size_t(b) * (Q::kWeights / kGroup) + i;
      auto spread = [&](const float* pairs) {
        const F32x8 words =
            Q::kRun == 32 ? splat<F32x8>(pairs[group]) : four_of_each(pairs + 2 * group);
        return U16x16(words);
      };
      const U16x16 scale = spread(scales), offset = Q::kHasOffset ? spread(offsets) : U16x16{};
      UNROLL for (int half = 0; half < 2; ++half) {
        store(out + 64 * group + 32 * half,
              scale_bytes(codes, half, 15 - Q::kCodeBits, scale) + offset);
      }
    });
  }
  return unit;
}

// totals[token][row] += the products over bytes [from, to) of each row.
template <int kTokens>
INLINE void multiply_tile(const uint8_t* weights, size_t stride, const Operand* operands,
                          size_t from, size_t to, U32x8* totals) {
  Words sums[kTokens][kTileRows] = {};
  const uint8_t* inputs[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) inputs[t] = (const uint8_t*)operands[t].input;
  size_t at = from;
  do {
    Words x[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) x[t] = load<Words>(inputs[t] + at);
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      Words w = load<Words>(weights + r * stride + at);
      keep_in_register(w);
      UNROLL for (int t = 0; t < kTokens; ++t) sums[t][r] = add_dot_shorts(sums[t][r], w, x[t]);
    }
  } while ((at += sizeof(Words)) < to);
  UNROLL for (int t = 0; t < kTokens; ++t) {
    U32x8 folded[kTileRows];
    UNROLL for (int r = 0; r < kTileRows; ++r) folded[r] = fold_to_8(sums[t][r]);
    totals[t] += sum_each(folded);
  }
}

// One tile of unpacked rows, each followed by its unit, times one block of tokens.
inline void multiply_block(const Product& product, const uint8_t* weights, int row, int token) {
  const size_t stride = quantized_bytes(product.matrix.columns), end = 2 * product.matrix.columns;
  const int tokens = min(kBlockTokens, product.count - token);
  const Operand* operands = product.operands + token;
  U32x8 totals[kBlockTokens];
  for (int t = 0; t < tokens; ++t) totals[t] = U32x8{};
  for (size_t from = 0; from < end; from += 2 * kTileColumns) {
    const size_t to = min(from + 2 * kTileColumns, end);
    int t = 0;
    for (; t + kTileTokens <= tokens; t += kTileTokens) {
      multiply_tile<kTileTokens>(weights, stride, operands + t, from, to, totals + t);
    }
    if (t < tokens) multiply_tile<1>(weights, stride, operands + t, from, to, totals + t);
  }

  const int rows = min(kTileRows, product.end_row - row);
  F32x8 units = {};
  for (int r = 0; r < rows; ++r) units[r] = load<float>(weights + r * stride + end);
  const __m256i wanted = __m256i(I32x8{0, 1, 2, 3, 4, 5, 6, 7} < rows);
  for (int t = 0; t < tokens; ++t) {
    const float unit = load<float>((const uint8_t*)operands[t].input + end);
    F32x8 result = to_floats(I32x8(totals[t])) * units * unit;
    float* out = operands[t].output + row;
    if (product.accumulate) result += _mm256_maskload_ps(out, wanted);
    if (rows == kTileRows) {
      std::memcpy(out, &result, kTileRows * sizeof(float));
    } else {
      for (int r = 0; r < rows; ++r) out[r] = result[r];
    }
  }
}

using UnpackRow = float (*)(const Matrix&, int, float*, uint8_t*);

inline void multiply_unpacked(const Product& product, UnpackRow unpack) {
  const size_t stride = quantized_bytes(product.matrix.columns), end = 2 * product.matrix.columns;
  float* const work = reinterpret_cast<float*>(product.scratch);
  uint8_t* const panel = product.scratch + 2 * stride;
  // With one block of tokens, each tile is used once, while it is still in L1.
  const int tiles = product.count > kBlockTokens ? kPanelBytes / (kTileRows * stride) : 1;
  const int panel_rows = kTileRows * max(tiles, 1);

  for (int first = product.first_row; first < product.end_row; first += panel_rows) {
    const int rows = min(panel_rows, product.end_row - first);
    for (int r = 0; r < rows; ++r) {
      store(panel + r * stride + end, unpack(product.matrix, first + r, work, panel + r * stride));
    }
    // A last tile of fewer rows also multiplies whatever follows them, and drops those results.
    for (int token = 0; token < product.count; token += kBlockTokens) {
      for (int r = 0; r < rows; r += kTileRows) {
        multiply_block(product, panel + r * stride, first + r, token);
      }
    }
  }
}

template <class Q>
void gemm(const Product& product) {
  multiply_unpacked(product, unpack_row<Q>);
}

}  // namespace pintpot::ISA
