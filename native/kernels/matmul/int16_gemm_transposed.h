// The GEMM for many tokens on AVX2, with the same results as int16_gemm.h's.
//
// The unpacked weights are transposed, so that a vector holds eight rows, and tokens are broadcast.
// A slab of weights then stays in L1 for a whole block of tokens, and little else passes through.
// Transposing costs as much as two more tokens, so it does not pay for an expert's few tokens.
#pragma once

#include "kernels/matmul/int16_operands.h"

namespace pintpot::ISA::int16::transposed {

constexpr int kRows = 32, kVectors = kRows / 8, kTokens = 2;
constexpr int kMinTokens = 36, kBlockTokens = 64;
constexpr size_t kSlabBytes = 512;  // of each row
constexpr size_t kStepBytes = 2 * kVectors * 32;

// The panel, two tiles to transpose, and the unpacking's own work.
constexpr bool fits(int columns) {
  return (kRows + 2 * kTileRows + 2) * quantized_bytes(columns) <= matmul_scratch_bytes(columns);
}

// Two tiles become vector `vector` of each step. A step has a pair of weights from the first half
// of a group, for every row, and then the matching pair from its second half.
inline void transpose(const uint8_t* upper, const uint8_t* lower, int columns, int vector,
                      uint8_t* panel) {
  panel += 32 * vector;
  for (int group = 0; group < columns / kGroup; ++group) {
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      __m256 rows[4];
      UNROLL for (int r = 0; r < 4; ++r) {
        const size_t at = 64 * (kTileRows * group + r) + 16 * quarter;
        rows[r] = _mm256_set_m128(load<__m128>(lower + at), load<__m128>(upper + at));
      }
      uint8_t* out =
          panel + (8 * group + quarter % 2 * 4) * kStepBytes + quarter / 2 * kStepBytes / 2;
      const __m256 low[2] = {_mm256_unpacklo_ps(rows[0], rows[1]),
                             _mm256_unpacklo_ps(rows[2], rows[3])};
      const __m256 high[2] = {_mm256_unpackhi_ps(rows[0], rows[1]),
                              _mm256_unpackhi_ps(rows[2], rows[3])};
      store(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
      store(out + kStepBytes, _mm256_shuffle_ps(low[0], low[1], 0xee));
      store(out + 2 * kStepBytes, _mm256_shuffle_ps(high[0], high[1], 0x44));
      store(out + 3 * kStepBytes, _mm256_shuffle_ps(high[0], high[1], 0xee));
    }
  }
}

// totals += the products over `bytes` of each input. int16_gemm.h explains `kWinograd`.
template <bool kWinograd>
INLINE void multiply_slab(const uint8_t* weights, const uint8_t* const (&inputs)[kTokens],
                          const uint8_t* const (&next)[kTokens], size_t bytes,
                          U32x8 (*totals)[kVectors]) {
  U32x8 sums[kTokens][kVectors];
  UNROLL for (int i = 0; i < kTokens * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = totals[i / kVectors][i % kVectors];
  }
  for (size_t at = 0; at < bytes; at += 64) {
    UNROLL for (int t = 0; t < kTokens; ++t) prefetch(next[t], at);
    UNROLL for (int step = 0; step < 8; ++step) {
      U16x16 x[kTokens], y[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) {
        x[t] = U16x16(_mm256_set1_ps(load<float>(inputs[t] + at + 4 * step)));
        y[t] = U16x16(_mm256_set1_ps(load<float>(inputs[t] + at + 4 * step + 32)));
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const size_t offset = step * kStepBytes + 32 * v;
        U16x16 a = load<U16x16>(weights + offset);
        keep_in_register(a);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          asm volatile("" : "+r"(weights));  // no register is left to keep b in
          const U16x16 b = load<U16x16>(weights + offset + kStepBytes / 2);
          sums[t][v] +=
              kWinograd ? dot_int16(x[t] + b, y[t] + a) : dot_int16(x[t], a) + dot_int16(y[t], b);
          asm volatile("" : "+x"(sums[t][v]));
        }
      }
    }
    weights += 8 * kStepBytes;
  }
  UNROLL for (int i = 0; i < kTokens * kVectors; ++i) {
    totals[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  }
}

struct Panel {
  uint8_t* codes;
  int first_row;
  float row_scales[kRows];
  uint32_t corrections[kRows];
};

__attribute__((noinline)) inline void multiply_block(const MatmulArgs& args, const Panel& panel,
                                                     int first_token) {
  const size_t end = 2 * args.matrix.columns;
  const int tokens = min(kBlockTokens, args.count - first_token);
  // The last token is repeated to fill the tile.
  auto input = [&](int t) {
    return (const uint8_t*)args.operands[min(first_token + t, args.count - 1)].input;
  };
  bool winograd[kBlockTokens / kTokens];
  for (int t = 0; t < tokens; t += kTokens) {
    winograd[t / kTokens] = load<RowTrailer>(input(t) + end).has_headroom &&
                            load<RowTrailer>(input(t + 1) + end).has_headroom;
  }

  U32x8 totals[kBlockTokens][kVectors] = {};
  for (size_t from = 0; from < end; from += kSlabBytes) {
    const uint8_t* const slab = panel.codes + from * kRows;
    const size_t bytes = min(kSlabBytes, end - from);
    const bool last = from + kSlabBytes >= end;
    for (int t = 0; t < tokens; t += kTokens) {
      const bool wraps = t + kTokens >= tokens;
      const int later = wraps && !last ? 0 : t + kTokens;
      const size_t ahead = !wraps ? from : last ? 0 : from + kSlabBytes;
      const uint8_t* const inputs[kTokens] = {input(t) + from, input(t + 1) + from};
      const uint8_t* const next[kTokens] = {input(later) + ahead, input(later + 1) + ahead};
      if (last) {
        UNROLL for (int i = 0; i < kTokens; ++i) {
          const int token = first_token + min(t + i, tokens - 1);
          prefetch_block<4 * kRows>(args.operands[token].output + panel.first_row, 0);
        }
      }
      if (winograd[t / kTokens]) {
        multiply_slab<true>(slab, inputs, next, bytes, totals + t);
      } else {
        multiply_slab<false>(slab, inputs, next, bytes, totals + t);
      }
    }
  }

  for (int t = 0; t < tokens; ++t) {
    const RowTrailer token = load<RowTrailer>(input(t) + end);
    const float scale = token.scale * args.matrix.scale;
    float* out = args.operands[first_token + t].output + panel.first_row;
    UNROLL for (int v = 0; v < kVectors; ++v, out += 8) {
      U32x8 total = totals[t][v];
      if (winograd[t / kTokens]) total -= load<U32x8>(panel.corrections + 8 * v) + token.correction;
      const F32x8 result = to_floats(I32x8(total)) * load<F32x8>(panel.row_scales + 8 * v) * scale;
      store(out, args.accumulate ? load<F32x8>(out) + result : result);
    }
  }
}

// Does as many of the matmul's rows as make whole panels, and returns the first that is left.
inline int multiply(const MatmulArgs& args, UnpackRows unpack) {
  const int columns = args.matrix.columns;
  if (args.count < kMinTokens || !fits(columns)) return args.first_row;
  const size_t stride = quantized_bytes(columns), tile_bytes = kTileRows * stride;
  float* const work = reinterpret_cast<float*>(args.scratch);
  uint8_t* const tiles = args.scratch + 2 * stride;
  Panel panel = {tiles + 2 * tile_bytes, args.first_row, {}, {}};
  for (; panel.first_row + kRows <= args.end_row; panel.first_row += kRows) {
    for (int r = 0; r < kRows; r += kTileRows) {
      const int lower = r / kTileRows % 2;
      unpack(args.matrix, panel.first_row + r, kTileRows,
             {tiles + lower * tile_bytes, panel.row_scales + r, panel.corrections + r, work});
      if (lower) transpose(tiles, tiles + tile_bytes, columns, r / 8, panel.codes);
    }
    for (int token = 0; token < args.count; token += kBlockTokens) {
      multiply_block(args, panel, token);
    }
  }
  return panel.first_row;
}

}  // namespace pintpot::ISA::int16::transposed
