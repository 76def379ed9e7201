// Attention's part of kernels/table.h: the kernels of each KV codec in core/kv_codecs.py.
#pragma once

#include "kernels/table.h"

namespace pintpot {

// Neighbouring tokens share bytes of a page, but never across a multiple of this.
constexpr int kPanel = 16;

// A block is one head's keys, or values, for one page. This is one pass of some query rows over it.
struct BlockPass {
  const uint8_t* block;
  int head_size, tokens, rows;
  // What the next pass will read. It is fetched from memory little by little during this one.
  const uint8_t* next;
  size_t next_bytes;
  uint8_t* scratch;  // block_scratch_bytes(head_size, rows), for this thread alone
  Path path;         // kGemm for a long span, which may round the page to make its products faster
};

constexpr size_t strip_bytes(int head_size) { return size_t(head_size + kPageTokens) * 128; }
constexpr size_t scales_bytes(int head_size) { return size_t(head_size) * 8; }
constexpr size_t block_scratch_bytes(int head_size, int rows) {
  return strip_bytes(head_size) + scales_bytes(head_size) + size_t(rows) * (2 * kPageTokens + 4);
}

struct CodecKernels {
  const char* name;
  int head_multiple;
  int bytes_per_64;  // values, with their scales
  bool rotated;      // if so, it is for the caller to rotate what goes in and comes out
  void (*store_key)(uint8_t* block, int head_size, int token, const float* key);
  void (*store_value)(uint8_t* block, int head_size, int token, const float* value);
  // Converts one query, in place, to what `score` reads.
  void (*pack_query)(float* query, int head_size, Path);
  // scores[row][token] = queries[row] . key[token], for at least the first `tokens`.
  void (*score)(const BlockPass&, const float* queries, float* scores);
  // sums[row] = sums[row] * rescales[row] + the sum of weights[row][token] * value[token].
  // The weights must be zero past the first `tokens`, and are overwritten.
  void (*sum_values)(const BlockPass&, float* weights, const float* rescales, float* sums);

  size_t block_bytes(int head_size) const {
    return size_t(kPageTokens) * head_size / 64 * bytes_per_64;
  }
};

// The running maximum and total of one row's softmax, in base 2.
struct SoftmaxState {
  float highest = -1e30f;  // finite, so that a page with nothing visible changes nothing
  float total = 0;
};

struct AttentionKernels {
  const CodecKernels* codecs;
  int codec_count;
  // Turns each row's scores into weights, 0 past `visible`. `rescales` are for the earlier pages.
  void (*online_softmax)(float* scores, int rows, int visible, SoftmaxState* softmaxes,
                         float* rescales);
  void (*rotate)(float* head, int head_size);
  void (*unrotate)(float* head, int head_size);
};

}  // namespace pintpot
