// F32, F16 and BF16 weights times float32 activations.
#pragma once

#include "kernels/quants/floats.h"

namespace pintpot::ISA {

template <class Type, Path kPath, int kRows, int kTokens>
void float_tile(const MatmulArgs& args, int row, int token) {
  const size_t stride = args.matrix.row_bytes, columns = args.matrix.columns;
  const uint8_t* weights = args.matrix.data + row * stride;
  const uint8_t* inputs[kTokens];
  for (int t = 0; t < kTokens; ++t) inputs[t] = (const uint8_t*)args.operands[token + t].input;

  Floats sums[kRows][kTokens] = {};
  auto add = [&](size_t at, auto read_weights, auto read_inputs) __attribute__((always_inline)) {
    Floats x[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) x[t] = read_inputs(inputs[t] + 4 * at);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const uint8_t* from = weights + r * stride + at * Type::kBytes;
      if (kPath == kMatvec) prefetch(from, kRows * stride);
      const Floats w = read_weights(from);
      UNROLL for (int t = 0; t < kTokens; ++t) sums[r][t] = fma(w, x[t], sums[r][t]);
    }
  };
  size_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) {
    add(
        at, [](const uint8_t* from) { return Type::read(from); },
        [](const uint8_t* from) { return F32::read(from); });
  }
  if (const int rest = columns - at) {
    add(
        at, [=](const uint8_t* from) { return read_part<Type>(from, rest); },
        [=](const uint8_t* from) { return read_part<F32>(from, rest); });
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int t = 0; t < kTokens; ++t)
        store_result(args, token + t, row + r, sum(sums[r][t]));
  }
}

// The paths differ only in that the matvec waits for memory, and so prefetches.
template <class Type, Path kPath>
void float_matmul(const MatmulArgs& args) {
  constexpr int kRows = 4, kTokens = 3, kTokensInCache = 24;
  for (int first = 0; first < args.count; first += kTokensInCache) {
    const int end = min(first + kTokensInCache, args.count);
    for (int row = args.first_row; row < args.end_row;) {
      const bool whole = row + kRows <= args.end_row;
      for (int token = first; token < end; token += kTokens) {
        with_constant<kTokens>(end - token, [&]<int kCount>() {
          (whole ? float_tile<Type, kPath, kRows, kCount>
                 : float_tile<Type, kGemm, 1, kCount>)(args, row, token);
        });
      }
      row += whole ? kRows : 1;
    }
  }
}

}  // namespace pintpot::ISA
