// Attention's part of table.h. codec_kernels.cpp fills it, once for each instruction set.
#pragma once

#include "kernels/table.h"

namespace pintpot {

// A block is one head's keys, or values, for one page.
struct CodecKernels {
  const char* name;
  int group_bytes;
  void (*store_key)(uint8_t* block, int head_size, int token, const float* key);
  void (*store_value)(uint8_t* block, int head_size, int token, const float* value);
  // scores[row][token] = queries[row] . key[token], for at least the first `tokens`.
  void (*score)(const uint8_t* block, int head_size, int tokens, const float* queries, int rows,
                float* scores);
  // sums[row] = sums[row] * rescale[row] + the first `tokens` of weights[row][token] * value[token]
  void (*mix)(const uint8_t* block, int head_size, int tokens, const float* weights,
              const float* rescale, int rows, float* sums);

  size_t block_bytes(int head_size) const {
    return size_t(kPageTokens) * (head_size / kGroup) * group_bytes;
  }
};

// The running maximum and total of one row's softmax, in base 2.
struct Softmax {
  float highest = -1e30f;  // finite, so that a page with nothing visible changes nothing
  float total = 0;
};

struct AttentionKernels {
  const CodecKernels* codecs;
  int codec_count;
  // Turns one page of scores into weights, 0 past `visible`. Returns the factor for earlier pages.
  float (*fold_scores)(float* scores, int visible, Softmax& softmax);
};

}  // namespace pintpot
