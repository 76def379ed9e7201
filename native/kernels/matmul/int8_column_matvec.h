// Quantised weights times a few tokens, for a type with `columns` and a CPU with a dot product.
//
// It is the int8 GEMM without the tile in memory. Transposing costs less than the row-by-row
// matvec's scaling of every eight products, and each further token then costs a fifth as much.
#pragma once

#include "kernels/matmul/int8_columns.h"

namespace pintpot::ISA::int8 {

// kLanes rows, of which those in [first_kept, end_kept) are wanted.
struct SpreadRows {
  int first, step, first_kept, end_kept;
};

template <class Q, int kTokens>
__attribute__((flatten, noinline)) void multiply_columns(const MatmulArgs& args,
                                                         const SpreadRows& rows, int first_token) {
  constexpr Format kFormat = kFormatOf<Q>;
  constexpr int kBytes = kSuperBlockBytes<Q>;
  const Matrix& matrix = args.matrix;
  const size_t stride = rows.step * matrix.row_bytes;
  const uint8_t* first = matrix.data + rows.first * matrix.row_bytes;
  const TokenBlock* blocks[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    blocks[t] = static_cast<const TokenBlock*>(args.operands[first_token + t].input);
  }
  Floats totals[kTokens][1] = {};
  ColumnGroup kept[kGroups][1];
  for (int left = matrix.columns / kGroup; left > 0; left -= kGroups) {
    unsigned refined = 0;
    UNROLL for (const TokenBlock* block : blocks) refined |= 1u << (block->refined() & 31);
    const Columns columns(first, stride);
    Q::columns(columns, min(left, kGroups), [&](int i, ColumnGroup& group) INLINED {
      UNROLL for (int r = 0; r < kLanes; ++r) {
        if (r * kGroups / kLanes == i) prefetch_block<kBytes>(columns.row(r), kStreamAhead);
      }
      const TokenGroup* tokens[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) tokens[t] = blocks[t]->groups + i;
      centre<Q>(group);
      add_group<kFormat>(&group, tokens, totals);
      if (refined >> i & 1) [[unlikely]] {
        copy_group<kFormat>(group, kept[i][0]);
      }
    });
    UNROLL for (int t = 0; t < kTokens; ++t) add_residual<kFormat>(kept, *blocks[t]++, totals + t);
    first += kBytes;
  }
  float results[kTokens][kLanes];
  UNROLL for (int t = 0; t < kTokens; ++t) store(results[t], totals[t][0] * matrix.scale);
  for (int t = 0; t < kTokens; ++t) {
    for (int r = rows.first_kept; r < rows.end_kept; ++r) {
      store_result(args, first_token + t, rows.first + r * rows.step, results[t][r]);
    }
  }
}

template <class Q>
void column_matvec(const MatmulArgs& args) {
  constexpr int kTokens = kGemmTokens < 4 ? kGemmTokens : 4;
  const Matrix& matrix = args.matrix;
  auto run = [&](const SpreadRows& rows) {
    for (int token = 0; token < args.count; token += kTokens) {
      with_constant<kTokens>(args.count - token,
                             [&]<int kCount>() { multiply_columns<Q, kCount>(args, rows, token); });
    }
  };
  int row = args.first_row;
  while (args.end_row - row >= kLanes) {
    // Each lane streams through its own part of the rows. An odd length keeps the lanes out of each
    // other's sets of the cache.
    const int step = ((args.end_row - row) / kLanes - 1) | 1;
    for (int i = row; i < row + step; ++i) run({i, step, 0, kLanes});
    row += kLanes * step;
  }
  if (matrix.rows < kLanes) {
    for (; row < args.end_row; ++row) run({row, 0, 0, 1});
  } else if (row < args.end_row) {
    const int first = min(row, matrix.rows - kLanes);
    run({first, 1, row - first, args.end_row - first});
  }
}

}  // namespace pintpot::ISA::int8
