// Quantised weights times many tokens, in int8.
//
// 256 columns of a tile of rows are unpacked into L1, and the tokens stream past them. The weights
// keep their stored values exactly. Each group's products are summed as integers and then scaled,
// which takes two FMAs for every eight dot products.
#pragma once

#include "kernels/matmul/int8_columns.h"

namespace pintpot::ISA::int8 {

constexpr int kVectors = 4, kTileRows = kVectors * kLanes;
// Tokens that share one unpacking. A block of each, and their totals, stay in L2.
constexpr int kPassTokens = 256;
// Tokens that exceed this come from L3, so each of their blocks then meets twice as many rows.
constexpr size_t kCachedTokenBytes = 400 << 10;

using Tile = ColumnGroup[kGroups][kVectors];
using Totals = Floats[kVectors];

struct Scratch {
  Tile tile;
  Totals totals[2 * kGemmRows / kTileRows * kPassTokens];
};
static_assert(sizeof(Scratch) <= kPanelBytes);

// Spreads the fetching of the rows that come next over the work on these.
struct Prefetcher {
  uintptr_t at;
  size_t stride;

  INLINE void advance() {
    prefetch_far(std::exchange(at, at + stride));
    asm("" : "+r"(at));  // or GCC keeps a register for each multiple of the stride
  }
};

// How often unpacking advances the prefetcher, for one group of one vector.
constexpr int fetches_for(int block_bytes) { return (kLanes * block_bytes / kGroups + 95) / 96; }

// 256 columns of kLanes rows become one vector of the tile.
template <class Q>
__attribute__((flatten)) void unpack_vector(const uint8_t* first, size_t stride,
                                            const int8_t* codebook, Tile& __restrict tile,
                                            int vector, Prefetcher& prefetcher) {
  constexpr int kFetches = fetches_for(kSuperBlockBytes<Q>);
  Prefetcher ahead = prefetcher;
  for_groups<Q>(first, stride, codebook, kGroups, [&](int i, ColumnGroup& group) INLINED {
    UNROLL for (int n = 0; n < kFetches; ++n) ahead.advance();
    arrange_for_gemm(group);
    copy_group<kFormatOf<Q>>(group, tile[i][vector]);
  });
  prefetcher = ahead;
}

// totals[t] += the tile's first `groups` times block `index` of each token. `next` has as many.
template <Format kFormat, int kTokens>
__attribute__((noinline)) void multiply_tile(const Tile& tile, int groups, const Operand* operands,
                                             size_t index, Totals* totals, Prefetcher& prefetcher,
                                             const Operand* next) {
  auto block_of = [&](const Operand& x) { return static_cast<const TokenBlock*>(x.input) + index; };
  Prefetcher ahead = prefetcher;
  const TokenGroup *tokens[kTokens], *next_tokens[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    tokens[t] = block_of(operands[t])->groups;
    next_tokens[t] = block_of(next[t])->groups;
  }
  const auto* weights = tile;
  do {
    add_group<kFormat>(*weights, tokens, totals);
    if constexpr (kNarrowSums) {  // whose tile of two tokens is too little work to hide L2's delay
      UNROLL for (const TokenGroup*& token : next_tokens) prefetch(token++, 0);
    }
    UNROLL for (const TokenGroup*& token : tokens) {
      ahead.advance();
      prefetch_far(reinterpret_cast<uintptr_t>(token++) + sizeof(TokenBlock));
    }
  } while (++weights < tile + groups);
  prefetcher = ahead;
  for (int t = 0; t < kTokens; ++t) add_residual<kFormat>(tile, *block_of(operands[t]), totals + t);
}

// All that differs between weight types.
struct Type {
  int block_bytes;  // of 256 weights
  void (*unpack)(const uint8_t*, size_t, const int8_t*, Tile&, int, Prefetcher&);
  // For one token, two, and so on.
  void (*multiply[kGemmTokens])(const Tile&, int, const Operand*, size_t, Totals*, Prefetcher&,
                                const Operand*);
};

inline void unpack_tile(const Type& type, const Matrix& matrix, int first_row, int end_row,
                        size_t block, Tile& tile, Prefetcher& ahead) {
  const size_t from = block * type.block_bytes;
  const size_t bytes = min<size_t>(type.block_bytes, matrix.row_bytes - from);
  for (int v = 0, row = first_row; v < kVectors; ++v, row += kLanes) {
    if (row + kLanes <= end_row && bytes == size_t(type.block_bytes)) {
      const uint8_t* first = matrix.data + row * matrix.row_bytes + from;
      type.unpack(first, matrix.row_bytes, matrix.codebook, tile, v, ahead);
      continue;
    }
    // At the matrix's edges, zeros stand in for what lies beyond.
    uint8_t padded[kLanes][kSuperBlock + kGroup] = {};
    for (int r = 0; r < min(kLanes, end_row - row); ++r) {
      std::memcpy(padded[r], matrix.data + (row + r) * matrix.row_bytes + from, bytes);
    }
    type.unpack(padded[0], sizeof *padded, matrix.codebook, tile, v, ahead);
  }
}

inline void store_totals(const MatmulArgs& args, int token, int row, int rows,
                         const Totals& totals) {
  float* const out = args.operands[token].output + row;
  if (rows < kTileRows) {
    for (int r = 0; r < rows; ++r) {
      store_result(args, token, row + r, totals[r / kLanes][r % kLanes] * args.matrix.scale);
    }
    return;
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats result = totals[v] * args.matrix.scale;
    store(out + v * kLanes, args.accumulate ? load<Floats>(out + v * kLanes) + result : result);
  }
}

// Rows [first_row, end_row), times up to kPassTokens tokens from `first_token` on.
inline void multiply_panel(const MatmulArgs& args, const Type& type, int first_row, int end_row,
                           int first_token, int tokens, Prefetcher& ahead) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(args.scratch);
  const Operand* const operands = args.operands + first_token;
  const int tiles = (end_row - first_row + kTileRows - 1) / kTileRows;
  std::memset(scratch.totals, 0, tiles * tokens * sizeof(Totals));
  for (int block = 0, left = args.matrix.columns / kGroup; left > 0; ++block, left -= kGroups) {
    for (int tile = 0, row = first_row; tile < tiles; ++tile, row += kTileRows) {
      unpack_tile(type, args.matrix, row, end_row, block, scratch.tile, ahead);
      for (int t = 0, count; t < tokens; t += count) {
        // A last tile of one or two tokens would wait on its own sums.
        count = tokens - t < 2 * kGemmTokens && tokens - t > kGemmTokens
                    ? (tokens - t + 1) / 2
                    : min(tokens - t, kGemmTokens);
        for (int i = t; left <= kGroups && i < t + count; ++i) {
          prefetch_block<sizeof(Totals)>(operands[i].output + row, 0);
        }
        const int next = t + count < tokens ? min(t + count, tokens - count) : 0;
        type.multiply[count - 1](scratch.tile, min(left, kGroups), operands + t, block,
                                 scratch.totals + tile * tokens + t, ahead, operands + next);
      }
    }
  }
  for (int t = 0; t < tokens; ++t) {
    for (int tile = 0, row = first_row; tile < tiles; ++tile, row += kTileRows) {
      store_totals(args, first_token + t, row, min(kTileRows, end_row - row),
                   scratch.totals[tile * tokens + t]);
    }
  }
}

inline void multiply(const MatmulArgs& args, const Type& type) {
  const Matrix& matrix = args.matrix;
  const bool cached = args.count * quantized_bytes(matrix.columns) <= kCachedTokenBytes;
  const int height = cached ? kGemmRows : 2 * kGemmRows;
  const int passes = (args.count + kPassTokens - 1) / kPassTokens;
  const int tokens = (args.count + passes - 1) / passes;
  // For each block of a tile: the bytes to fetch, and the chances to do so.
  const size_t bytes = kTileRows * type.block_bytes;
  const size_t fetches = (passes * kVectors * fetches_for(type.block_bytes) + args.count) * kGroups;
  for (int row = args.first_row; row < args.end_row; row += height) {
    const int end = min(row + height, args.end_row);
    const uint8_t* next =
        end == args.end_row && args.next ? args.next : matrix.data + end * matrix.row_bytes;
    Prefetcher ahead = {reinterpret_cast<uintptr_t>(next), (bytes + fetches - 1) / fetches};
    for (int token = 0; token < args.count; token += tokens) {
      multiply_panel(args, type, row, end, token, min(tokens, args.count - token), ahead);
    }
  }
}

template <class Q>
void gemm(const MatmulArgs& args) {
  static constexpr Type kType = []<int... i>(std::integer_sequence<int, i...>) {
    return Type{kSuperBlockBytes<Q>, unpack_vector<Q>, {multiply_tile<kFormatOf<Q>, i + 1>...}};
  }(std::make_integer_sequence<int, kGemmTokens>());
  multiply(args, kType);
}

}  // namespace pintpot::ISA::int8
