// The innermost products of attention: a few query rows times a strip of one or two panels.
#pragma once

#include "kernels/kv_codecs/floats.h"

namespace pintpot::ISA {

constexpr int kTileRows = 6, kStrip = kLanes == 16 ? 2 * kPanel : kPanel;
constexpr int kStripVectors = kStrip / kLanes;

// Floats must be widened for each tile, so it has as many rows as the registers hold.
constexpr int kFloatRows = kLanes == 16 ? 8 : kTileRows;

template <int kMost = kTileRows>
INLINE void for_row_tiles(int rows, auto run) {
  for (int row = 0; row < rows;) {
    const int left = rows - row;
    // Under four rows cannot hide the latency of the additions: 8 goes as 4 and 4, not 6 and 2.
    const int count = left > kMost && left < kMost + 4 ? left - 4 : min(left, kMost);
    with_constant<kMost>(count, [&]<int kRows>() { run.template operator()<kRows>(row); });
    row += count;
  }
}

// Spreads the fetching of the next block over a pass, so that memory and arithmetic overlap. It
// takes a little from each of kStreams parts in turn.
class Prefetcher {
 public:
  // A tile of `rows` by `vectors` calls `advance` once for every `depth` of k.
  Prefetcher(const BlockPass& pass, int depth, int vectors = kStripVectors, int rows = kTileRows)
      : first_(reinterpret_cast<uintptr_t>(pass.next)), part_(pass.next_bytes / kStreams) {
    const size_t tiles = (pass.rows + rows - 1) / rows;
    const size_t calls = tiles * (kPageTokens / (vectors * kLanes)) * (pass.head_size / depth);
    wrap_ = pass.next_bytes - (pass.next_bytes + calls - 1) / calls;
  }

  void advance() {
    prefetch_far(first_ + at_);
    at_ += part_;
    if (at_ >= kStreams * part_) at_ -= wrap_;
  }

 private:
  uintptr_t first_;
  size_t part_, wrap_, at_ = 0;
};

// Where vector v of a strip starts, in elements of a panel whose rows are `depth` many.
INLINE size_t strip_element(size_t depth, int v) { return element(depth, 0, v * kLanes); }

// For eight query rows, that fetches each line once.
constexpr int kFloatDepth = 4, kFetchDepth = kLanes == 16 ? 1 : 4;

INLINE Prefetcher float_prefetcher(const BlockPass& pass) {
  return {pass, kFetchDepth, kStripVectors, kFloatRows};
}

// out[row][n] = (for values, out[row][n] * rescales[row] +) the sum over k of a[row][k] * B[k][n]
template <class Type, Side kSide, int kRows>
__attribute__((noinline, flatten)) void float_strip(const uint8_t* strip, size_t head_size,
                                                    size_t k_end, const float* a,
                                                    const float* rescales, float* out,
                                                    Prefetcher& prefetcher) {
  const size_t depth = kSide == kKeys ? head_size : kPageTokens;
  const size_t out_stride = kSide == kKeys ? kPageTokens : head_size;
  Prefetcher ahead = prefetcher;
  Floats sums[kRows][kStripVectors] = {};
  if constexpr (kSide == kValues) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        sums[r][v] = load<Floats>(out + r * out_stride + v * kLanes) * rescales[r];
      }
    }
  }
  const float* rows[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) rows[r] = a + r * depth;
  auto add = [&](size_t k) {
    Floats b[kStripVectors];
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      b[v] = Type::read(strip + Type::kBytes * (strip_element(depth, v) + k * kPanel));
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat<Floats>(rows[r][k]);
      UNROLL for (int v = 0; v < kStripVectors; ++v) sums[r][v] = fma(factor, b[v], sums[r][v]);
    }
  };
  for (; k_end >= kFloatDepth; k_end -= kFloatDepth) {
    UNROLL for (int k = 0; k < kFloatDepth; ++k) {
      if (k % kFetchDepth == 0) ahead.advance();
      add(k);
    }
    UNROLL for (const float*& row : rows) {
      row += kFloatDepth;
      // Or GCC keeps an offset for each row and k, and runs out of registers.
      if constexpr (kSide == kKeys) asm("" : "+r"(row));
    }
    strip += kFloatDepth * kPanel * Type::kBytes;
  }
  if constexpr (kSide == kValues) {
    for (size_t k = 0; k < k_end; ++k) add(k);
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      store(out + r * out_stride + v * kLanes, sums[r][v]);
    }
  }
  prefetcher = ahead;
}

// All rows times a strip of floats, which is columns n onwards of B.
template <class Type, Side kSide>
void multiply_floats(const BlockPass& pass, const uint8_t* strip, size_t n, const float* a,
                     const float* rescales, float* out, Prefetcher& prefetcher) {
  const size_t size = pass.head_size;
  for_row_tiles<kFloatRows>(pass.rows, [&]<int kRows>(size_t row) {
    if constexpr (kSide == kKeys) {
      float_strip<Type, kSide, kRows>(strip, size, size, a + row * size, nullptr,
                                      out + row * kPageTokens + n, prefetcher);
    } else {
      float_strip<Type, kSide, kRows>(strip, size, pass.tokens, a + row * kPageTokens,
                                      rescales + row, out + row * size + n, prefetcher);
    }
  });
}

}  // namespace pintpot::ISA
