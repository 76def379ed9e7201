// Attention among all patches of an image, block by block with an online softmax.
//
// Each lane of a vector is another query, so no maximum or sum ever crosses lanes, and both
// products are the same loop: a word of a key, or of one dimension's values, times a vector of
// words. On x86 a word is two int16, which doubles the rate. Elsewhere it is one float.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/vision/table.h"

namespace pintpot::ISA::vision {

// The norms of two vectors bound their product, so with these no sum leaves int32.
constexpr float kNorm = 32000, kHighestWeight = 7680;
static_assert(kKeyBlock * kHighestWeight * kHighestWeight < 65500.0 * 65500);

#ifdef PINTPOT_INT16_GEMM
constexpr int kPack = 2;

INLINE Words multiply_add(Words total, Words a, Words b) { return add_dot_int16(total, a, b); }

INLINE Floats as_floats(Words total) { return __builtin_convertvector(Ints(total), Floats); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
template <class Word, class Float>
INLINE Word pack(const Float* x) {
  auto whole = [](Float value) { return __builtin_bit_cast(Word, value + 0x1.8p23f); };
  return (whole(x[0]) & 0xffff) | whole(x[1]) << 16;
}
#else
constexpr int kPack = 1;

INLINE Words multiply_add(Words total, Words a, Words b) {
  return Words(fma(Floats(a), Floats(b), Floats(total)));
}

INLINE Floats as_floats(Words total) { return Floats(total); }

template <class Word, class Float>
INLINE Word pack(const Float* x) {
  return __builtin_bit_cast(Word, x[0]);
}
#endif

// A tile of sums fills the registers: AVX2 has 16, and the others 32.
constexpr int kRows = 6, kVectors = kLanes == 8 ? 2 : 4, kQueries = kVectors * kLanes;
static_assert(kKeyBlock % kRows == 0 && kQueryTask % kQueries == 0);

constexpr int whole_tiles(int rows) { return (rows + kRows - 1) / kRows * kRows; }

// Rows of words, each with its own scale.
struct PackedRows {
  float* scales;
  uint32_t* words;
  int rows, depth;

  PackedRows(uint8_t* at, int count, int values)
      : scales(reinterpret_cast<float*>(at)),
        words(reinterpret_cast<uint32_t*>(at) + whole_tiles(count)),
        rows(whole_tiles(count)),
        depth(values / kPack) {}

  uint8_t* end() const { return reinterpret_cast<uint8_t*>(words + rows * depth); }
};

// A row for each key, then a row for each dimension of the values.
inline size_t block_bytes(int size) {
  return 4 * (kKeyBlock * (1 + size / kPack) + whole_tiles(size) * (1 + kKeyBlock / kPack));
}

struct KeyBlock {
  PackedRows keys, values;

  KeyBlock(const VisionHead& head, int block)
      : keys(head.blocks + block * block_bytes(head.size), kKeyBlock, head.size),
        values(keys.end(), head.size, kKeyBlock) {}
};

// Returns the words' scale, and overwrites `x`.
inline float pack_row(float* x, int count, uint32_t* out) {
  const float scale = __builtin_sqrtf(dot(x, x, count)) / kNorm;
  scale_and_gate(x, scale > 1e-20f ? 1 / scale : 0, nullptr, count, x);
  for (int i = 0; i < count; i += kPack) *out++ = pack<uint32_t>(x + i);
  return scale;
}

// Patches past the last read as the last.
inline void rotate(const VisionHead& head, int patch, int offset, float* out) {
  const size_t row = min(patch, head.patches - 1), half = head.size / 2;
  const float *a = head.qkv + row * 3 * head.width + offset, *b = a + half;
  const float *cos = head.cos_sin + row * head.size, *sin = cos + half;
  for (size_t i = 0; i < half; ++i) {
    out[i] = a[i] * cos[i] - b[i] * sin[i];
    out[half + i] = b[i] * cos[i] + a[i] * sin[i];
  }
}

inline void pack_block(const VisionHead& head, int index) {
  const auto [keys, values] = KeyBlock(head, index);
  const int first = index * kKeyBlock, count = min(kKeyBlock, head.patches - first);
  float row[kMaxVisionHeadSize];
  for (int key = 0; key < kKeyBlock; ++key) {
    rotate(head, first + key, head.width, row);
    keys.scales[key] = pack_row(row, head.size, keys.words + key * keys.depth);
  }
  const size_t stride = 3 * head.width;
  const float* from = head.qkv + first * stride + 2 * head.width;
  for (int i = 0; i < values.rows; ++i) {
    for (int key = 0; key < kKeyBlock; ++key) {
      row[key] = key < count && i < head.size ? from[key * stride + i] : 0;
    }
    values.scales[i] = pack_row(row, kKeyBlock, values.words + i * values.depth);
  }
}

using PerQuery = Floats[kVectors];  // one value for each query of a tile
using WordsPerQuery = Words[kVectors];

// Calls emit(row, vector, the row times those queries' columns of `by`)
INLINE void multiply(const PackedRows& packed, const WordsPerQuery* by, auto emit) {
  const size_t depth = packed.depth;
  for (int first = 0; first < packed.rows; first += kRows) {
    const uint32_t* words = packed.words + first * depth;
    Words sums[kRows][kVectors] = {};
    size_t i = 0;
    do {
      Words columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load<Words>(&by[i][v]);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words word = splat<Words>(words[r * depth + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = multiply_add(sums[r][v], word, columns[v]);
        }
      }
    } while (++i < depth);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const float scale = packed.scales[first + r];
      UNROLL for (int v = 0; v < kVectors; ++v) emit(first + r, v, as_floats(sums[r][v]) * scale);
    }
  }
}

// kQueries queries, and what they have gathered so far. Scores leave out the query's scale.
class QueryTile {
 public:
  static size_t bytes(int size) { return sizeof(PerQuery) * (3 + size + whole_tiles(size)); }

  QueryTile(uint8_t* at, int size)
      : scales_(*reinterpret_cast<PerQuery*>(at)),
        highest_((&scales_)[1]),
        total_((&scales_)[2]),
        queries_(reinterpret_cast<WordsPerQuery*>(&scales_ + 3)),
        sums_(&scales_ + 3 + size) {}

  void start(const VisionHead& head, int first) {
    std::memset(&scales_, 0, bytes(head.size));
    float row[kMaxVisionHeadSize];
    uint32_t words[kMaxVisionHeadSize];
    const float to_base_2 = 1.44269504f / __builtin_sqrtf(head.size);
    for (int query = 0; query < kQueries; ++query) {
      const int v = query / kLanes, lane = query % kLanes;
      rotate(head, first + query, 0, row);
      scales_[v][lane] = pack_row(row, head.size, words) * to_base_2;
      for (int i = 0; i < head.size / kPack; ++i) queries_[i][v][lane] = words[i];
      highest_[v][lane] = -1e30f;
    }
  }

  // Weights are relative to the block's own highest score, so that they use all their bits.
  void add(const KeyBlock& block, int count, PerQuery* scores) {
    multiply(block.keys, queries_, [&](int key, int v, Floats x) INLINED { scores[key][v] = x; });
    WordsPerQuery* const weights = reinterpret_cast<WordsPerQuery*>(scores);
    Floats earlier[kVectors], these[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const Floats scale = scales_[v], peak = highest_of(scores, v);
      Floats total = {};
      for (int key = 0; key < kKeyBlock; key += kPack) {
        Floats some[kPack];
        UNROLL for (int i = 0; i < kPack; ++i) {
          some[i] = key + i < count ? weight_of((scores[key + i][v] - peak) * scale) : Floats{};
        }
        total += kPack == 2 ? some[0] + some[kPack - 1] : some[0];
        store(&weights[key / kPack][v], pack<Words>(some));
      }
      const Floats highest = max(highest_[v], peak);
      earlier[v] = exp2((highest_[v] - highest) * scale);
      these[v] = exp2((peak - highest) * scale);
      highest_[v] = highest;
      total_[v] = total_[v] * earlier[v] + total * these[v];
    }
    PerQuery* const sums = sums_;
    multiply(block.values, weights, [&](int i, int v, Floats x) INLINED {
      sums[i][v] = fma(x, these[v], sums[i][v] * earlier[v]);
    });
  }

  void finish(const VisionHead& head, int first) const {
    for (int query = 0; query < min(kQueries, head.patches - first); ++query) {
      const int v = query / kLanes, lane = query % kLanes;
      float* out = head.out + size_t(first + query) * head.width;
      const float factor = 1 / total_[v][lane];
      for (int i = 0; i < head.size; ++i) out[i] = sums_[i][v][lane] * factor;
    }
  }

 private:
  INLINE static Floats highest_of(const PerQuery* scores, int v) {
    Floats peaks[4] = {scores[0][v], scores[1][v], scores[2][v], scores[3][v]};
    for (int key = 4; key < kKeyBlock; key += 4) {
      UNROLL for (int i = 0; i < 4; ++i) peaks[i] = max(peaks[i], scores[key + i][v]);
    }
    return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
  }

  // kHighestWeight * 2^x for x <= 0. A shorter `exp2`: it errs by 6e-5, less than the rounding.
  INLINE static Floats weight_of(Floats x) {
    constexpr float kRound = 0x1.8p23f + 127;
    x = max(splat<Floats>(-60.f), x);
    const Floats shifted = x + kRound, rest = x - (shifted - kRound);
    constexpr float kTerms[] = {5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f};
    Floats series = splat<Floats>(9.6181291e-3f * kHighestWeight);
    UNROLL for (float term : kTerms) {
      series = fma(series, rest, splat<Floats>(term * kHighestWeight));
    }
    return series * Floats(Words(shifted) << 23);
  }

  PerQuery &scales_, &highest_, &total_;
  WordsPerQuery* const queries_;
  PerQuery* const sums_;
};

inline void attend(const VisionHead& head, int first, uint8_t* scratch) {
  auto each_tile = [&](auto act) INLINED {
    uint8_t* at = scratch + kKeyBlock * sizeof(PerQuery);
    for (int query = first; query < min(first + kQueryTask, head.patches); query += kQueries) {
      act(QueryTile(at, head.size), query);
      at += QueryTile::bytes(head.size);
    }
  };
  each_tile([&](QueryTile tile, int query) { tile.start(head, query); });
  for (int key = 0; key < head.patches; key += kKeyBlock) {
    const KeyBlock block(head, key / kKeyBlock);
    each_tile([&](QueryTile tile, int) {
      tile.add(block, head.patches - key, reinterpret_cast<PerQuery*>(scratch));
    });
  }
  each_tile([&](QueryTile tile, int query) { tile.finish(head, query); });
}

}  // namespace pintpot::ISA::vision
