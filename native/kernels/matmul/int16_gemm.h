// Weights times many tokens in int16, on x86: for FP8, for the vision encoder's floats, and on AVX2
// for the types with signed codes.
//
// Each row of weights is unpacked once to int16 with its scales multiplied in, and each
// token is rounded to int16, both with one scale for the whole row. The inner loop is then only
// multiply and add, the same for every type. On AVX2 signed int8 would need three multiplier slots
// for 32 products and a conversion to float for each group; int16 needs two.
//
// A token's scale is its L2 norm over 32,000. That is several times finer than int8 with a scale
// for each 32, until one value is thousands of times the rest: then the rest are rounded coarsely.
//
// The scales bound the rows' norms, so by Cauchy-Schwarz no dot product leaves int32. Sums of
// integers are exact, so a token's result does not depend on the tile that it falls in.
#pragma once

#include "kernels/matmul/int16_gemm_transposed.h"

namespace pintpot::ISA::int16 {

constexpr int kTileTokens = kLanes / 4;
// Columns at a time: a tile of weights stays in L1 while the tokens stream past it.
constexpr int kTileColumns = 2048;
// Tokens at a time: they stay in L2, beside the panel of unpacked weights.
constexpr int kBlockTokens = 32;
// With no more tokens than this there is one block, and each tile is used as soon as it is made.
constexpr int kFewTokens = 40;
constexpr int kPanelRows = 48;

using Totals = uint32_t[kPanelRows];

// Without an instruction that both multiplies and adds, the multipliers are the busiest units.
// Winograd's identity trades every other multiply for an add, which any unit can do:
//
//   x a + y b = (x + b)(y + a) - x y - a b
//
// The last two terms are summed once for each row, as its `correction`. The result is the same, bit
// for bit.
template <int kTokens, bool kWinograd>
INLINE void add_group(const uint8_t* weights, const uint8_t* const* inputs, size_t at,
                      Words (&sums)[kTokens][kTileRows]) {
  if constexpr (kWinograd) {
    U16x16 x[kTokens], y[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      x[t] = load<U16x16>(inputs[t] + at);
      y[t] = load<U16x16>(inputs[t] + at + 32);
      keep_in_register(x[t]);
      keep_in_register(y[t]);
    }
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      U16x16 a = load<U16x16>(weights + 64 * r);
      keep_in_register(a);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        asm volatile("" : "+r"(weights));  // no register is left to keep b in
        const U16x16 b = load<U16x16>(weights + 64 * r + 32);
        sums[t][r] = add_dot_int16(sums[t][r], Words(x[t] + b), Words(y[t] + a));
      }
    }
  } else {
    UNROLL for (size_t part = 0; part < 64; part += sizeof(Words)) {
      Words x[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) x[t] = load<Words>(inputs[t] + at + part);
      UNROLL for (int r = 0; r < kTileRows; ++r) {
        Words w = load<Words>(weights + 64 * r + part);
        keep_in_register(w);
        UNROLL for (int t = 0; t < kTokens; ++t) sums[t][r] = add_dot_int16(sums[t][r], w, x[t]);
      }
    }
  }
}

// totals[token][first + row] += the products over bytes [from, to) of each row.
template <int kTokens, bool kWinograd>
INLINE void multiply_tile(const uint8_t* weights, const Operand* operands, size_t from, size_t to,
                          Totals* totals, int first) {
  Words sums[kTokens][kTileRows] = {};
  const uint8_t* inputs[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) inputs[t] = (const uint8_t*)operands[t].input;
  size_t at = from;
  weights += from * kTileRows;
  do {
    add_group<kTokens, kWinograd>(weights, inputs, at, sums);
    weights += 64 * kTileRows;
  } while ((at += 64) < to);
  UNROLL for (int t = 0; t < kTokens; ++t) {
    U32x8 folded[kTileRows];
    UNROLL for (int r = 0; r < kTileRows; ++r) folded[r] = fold_to_8(sums[t][r]);
    store(totals[t] + first, load<U32x4>(totals[t] + first) + sum_each(folded));
  }
}

// Some tokens, and their sums with each row of a panel.
class Block {
 public:
  Block(const MatmulArgs& args, int first_token, int tokens)
      : args_(args),
        operands_(args.operands + first_token),
        tokens_(min(tokens, args.count - first_token)),
        end_(2 * args.matrix.columns) {
    std::memset(totals_, 0, tokens_ * sizeof(Totals));
    for (int t = 0; t < tokens_; t += kTileTokens) {
      bool winograd = !kFusedDot;
      for (int i = t; i < min(t + kTileTokens, tokens_); ++i) winograd &= trailer(i).has_headroom;
      winograd_[t / kTileTokens] = winograd;
    }
  }

  // One tile, which is rows `first` and on of the panel.
  void multiply(const uint8_t* weights, int first) {
    for (size_t from = 0; from < end_; from += 2 * kTileColumns) {
      const size_t to = min(from + 2 * kTileColumns, end_);
      for (int t = 0; t < tokens_; t += kTileTokens) {
        with_constant<kTileTokens>(tokens_ - t, [&]<int kCount>() INLINED {
          if constexpr (!kFusedDot) {
            if (winograd_[t / kTileTokens]) {
              return multiply_tile<kCount, true>(weights, operands_ + t, from, to, totals_ + t,
                                                 first);
            }
          }
          multiply_tile<kCount, false>(weights, operands_ + t, from, to, totals_ + t, first);
        });
      }
    }
  }

  void store_results(int first_row, int rows, const float* row_scales,
                     const uint32_t* corrections) const {
    for (int t = 0; t < tokens_; ++t) {
      const RowTrailer token = trailer(t);
      const float scale = token.scale * args_.matrix.scale;
      float* const out = operands_[t].output + first_row;
      for (int r = 0; r < rows; r += 8) {
        U32x8 total = load<U32x8>(totals_[t] + r);
        if (winograd_[t / kTileTokens]) total -= load<U32x8>(corrections + r) + token.correction;
        const F32x8 result = to_floats(I32x8(total)) * load<F32x8>(row_scales + r) * scale;
        if (r + 8 <= rows) {
          store(out + r, args_.accumulate ? load<F32x8>(out + r) + result : result);
        } else {
          for (int i = r; i < rows; ++i) {
            out[i] = args_.accumulate ? out[i] + result[i - r] : result[i - r];
          }
        }
      }
    }
  }

 private:
  RowTrailer trailer(int token) const {
    return load<RowTrailer>((const uint8_t*)operands_[token].input + end_);
  }

  const MatmulArgs& args_;
  const Operand* const operands_;
  const int tokens_;
  const size_t end_;
  bool winograd_[kFewTokens / kTileTokens];
  alignas(64) Totals totals_[kFewTokens];
};

inline void multiply_unpacked(const MatmulArgs& args, UnpackRows unpack) {
  const size_t stride = quantized_bytes(args.matrix.columns);
  float* const work = reinterpret_cast<float*>(args.scratch);
  uint8_t* const panel = args.scratch + 2 * stride;
  const bool few = args.count <= kFewTokens;
  const int tiles = max<int>(kPanelBytes / (kTileRows * stride), 2);
  const int panel_rows = few ? kPanelRows : min(kTileRows * tiles, kPanelRows);
  const int block_tokens = few ? kFewTokens : kBlockTokens;
  float row_scales[kPanelRows] = {};
  uint32_t corrections[kPanelRows] = {};

  const int first_row = kFusedDot ? args.first_row : transposed::multiply(args, unpack);
  for (int first = first_row; first < args.end_row; first += panel_rows) {
    const int rows = min(panel_rows, args.end_row - first);
    for (int token = 0; token < args.count; token += block_tokens) {
      Block block(args, token, block_tokens);
      for (int r = 0; r < rows; r += kTileRows) {
        uint8_t* const tile = few ? panel : panel + r * stride;
        // A last tile of fewer rows also multiplies whatever follows them, and drops the results.
        if (token == 0) {
          unpack(args.matrix, first + r, min(kTileRows, rows - r),
                 {tile, row_scales + r, corrections + r, work});
        }
        block.multiply(tile, r);
      }
      block.store_results(first, rows, row_scales, corrections);
    }
  }
}

template <class Q>
void gemm(const MatmulArgs& args) {
  multiply_unpacked(args, unpack_rows<Q>);
}

}  // namespace pintpot::ISA::int16
