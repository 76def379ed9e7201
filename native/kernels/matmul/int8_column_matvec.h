// Quantised weights times a few tokens, for a type with `columns` and a CPU with a dot product.
//
// It is the int8 GEMM without the tile in memory. Transposing costs less than the row-by-row
// matvec's scaling of every eight products, and each further token then costs far less.
#pragma once

#include "kernels/matmul/int8_columns.h"

namespace pintpot::ISA::int8 {

// Each lane streams through its own `step` rows, which are this many bytes.
struct Streams {
  const uint8_t* first;
  size_t bytes;
};

// One row of each stream: `row`, `row + step` and so on. Only lanes [first_lane, end_lane) count.
struct LaneRows {
  int row, step, first_lane, end_lane;
  Streams own, next;
};

template <class Q, int kTokens>
__attribute__((flatten, noinline)) void multiply_columns(const MatmulArgs& args,
                                                         const LaneRows& rows, int first_token) {
  constexpr Format kFormat = kFormatOf<Q>;
  constexpr int kBytes = kSuperBlockBytes<Q>;
  const Matrix& matrix = args.matrix;
  const uint8_t* first = matrix.data + rows.row * matrix.row_bytes;
  const TokenBlock* blocks[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    blocks[t] = static_cast<const TokenBlock*>(args.operands[first_token + t].input);
  }
  Floats totals[kTokens][1] = {};
  ColumnGroup kept[kGroups][1];
  for (int left = matrix.columns / kGroup; left > 0; left -= kGroups, first += kBytes) {
    unsigned refined = 0;
    UNROLL for (const TokenBlock* block : blocks) refined |= 1u << (block->refined() & 31);
    // Near their end, these streams fetch the start of the next.
    const size_t lead = first - rows.own.first + kStreamAhead;
    const bool wraps = lead >= rows.own.bytes;
    const Streams& fetched = wraps ? rows.next : rows.own;
    uintptr_t ahead = uintptr_t(fetched.first) + lead - (wraps ? rows.own.bytes : 0);
    const size_t ahead_stride = fetched.bytes;

    for_groups<Q>(first, rows.own.bytes, matrix.codebook, min(left, kGroups),
                  [&](int i, ColumnGroup& group) INLINED {
                    for (int r = i * kLanes / kGroups; r < (i + 1) * kLanes / kGroups; ++r) {
                      prefetch_block<kBytes>(reinterpret_cast<const void*>(ahead), 0);
                      ahead += ahead_stride;
                      asm("" : "+r"(ahead));  // or GCC keeps a register for each row
                    }
                    const TokenGroup* tokens[kTokens];
                    UNROLL for (int t = 0; t < kTokens; ++t) tokens[t] = blocks[t]->groups + i;
                    add_group<kFormat>(&group, tokens, totals);
                    if (refined >> i & 1) [[unlikely]] {
                      copy_group<kFormat>(group, kept[i][0]);
                    }
                  });
    UNROLL for (int t = 0; t < kTokens; ++t) add_residual<kFormat>(kept, *blocks[t]++, totals + t);
  }
  float results[kTokens][kLanes];
  UNROLL for (int t = 0; t < kTokens; ++t) store(results[t], totals[t][0] * matrix.scale);
  for (int t = 0; t < kTokens; ++t) {
    for (int lane = rows.first_lane; lane < rows.end_lane; ++lane) {
      store_result(args, first_token + t, rows.row + lane * rows.step, results[t][lane]);
    }
  }
}

constexpr int kMatvecTokens = kGemmTokens > 1 ? 4 : 1;
using MultiplyColumns = void (*)(const MatmulArgs&, const LaneRows&, int);

// `multiply` has a kernel for one token, two, and so on.
inline void stream_rows(const MatmulArgs& args, const MultiplyColumns* multiply) {
  const Matrix& matrix = args.matrix;
  auto run = [&](const LaneRows& rows) {
    for (int token = 0; token < args.count; token += kMatvecTokens) {
      multiply[min(args.count - token, kMatvecTokens) - 1](args, rows, token);
    }
  };
  // An odd length keeps the streams out of each other's sets of the cache.
  auto step_from = [&](int row) { return max((args.end_row - row) / kLanes - 1, 0) | 1; };
  auto streams_from = [&](int row) {
    return Streams{matrix.data + row * matrix.row_bytes, step_from(row) * matrix.row_bytes};
  };
  int row = args.first_row;
  while (args.end_row - row >= kLanes) {
    const int step = step_from(row), end = row + kLanes * step;
    const bool leaves = end == args.end_row && args.next;
    const Streams next =
        leaves ? Streams{args.next, streams_from(args.first_row).bytes} : streams_from(end);
    for (int i = row; i < row + step; ++i) run({i, step, 0, kLanes, streams_from(row), next});
    row = end;
  }
  // The last few rows go with others that are then dropped, or else each one fills every lane.
  if (matrix.rows >= kLanes && row < args.end_row) {
    const int first = min(row, matrix.rows - kLanes);
    const Streams own = {matrix.data + first * matrix.row_bytes, matrix.row_bytes};
    return run({first, 1, row - first, args.end_row - first, own, own});
  }
  for (; row < args.end_row; ++row) {
    const Streams own = {matrix.data + row * matrix.row_bytes, 0};
    run({row, 0, 0, 1, own, own});
  }
}

template <class Q>
void column_matvec(const MatmulArgs& args) {
  static constexpr auto kKernels = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array<MultiplyColumns, kMatvecTokens>{multiply_columns<Q, i + 1>...};
  }(std::make_integer_sequence<int, kMatvecTokens>());
  stream_rows(args, kKernels.data());
}

}  // namespace pintpot::ISA::int8
