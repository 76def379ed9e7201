// Passes over a row of logits, whatever the instruction set. logits.cpp fills one table for each.
#pragma once

#include <cstdint>

namespace pintpot {

struct Penalties {
  float repeat, frequency, presence;
};

struct ExpSums {
  float all, above_floor;
};

struct LogitKernels {
  // NaN if any is.
  float (*max_logit)(const float* logits, int count);
  // Sums of exp(logit - peak): over all logits, and over those from `floor` up.
  ExpSums (*sum_exp)(const float* logits, int count, float peak, float floor);
  // `seen` counts each token's occurrences. Logits with a count of 0 do not change.
  void (*penalize)(float* logits, const float* seen, int count, Penalties);
  // The last i below `end` at which tokens[i - 1] is `first` and tokens[i] is `second`, or 0.
  int (*last_pair)(const int32_t* tokens, int end, int32_t first, int32_t second);
};

}  // namespace pintpot
