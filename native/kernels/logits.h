// Passes over a row of logits, whatever the instruction set. logits.cpp fills one table for each.
#pragma once

#include <cstdint>

namespace pintpot {

struct Penalties {
  float repeat, frequency, presence;
};

struct Mass {
  float all, admitted;
};

struct LogitKernels {
  // NaN if any is.
  float (*highest)(const float* logits, int count);
  // Sums of exp(logit - peak). Those from `floor` up are admitted.
  Mass (*weigh)(const float* logits, int count, float peak, float floor);
  // Leaves the logits whose `seen` is 0.
  void (*penalize)(float* logits, const float* seen, int count, Penalties);
  // The last i below `end` at which tokens[i - 1] is `first` and tokens[i] is `second`, or 0.
  int (*last_pair)(const int32_t* tokens, int end, int32_t first, int32_t second);
};

}  // namespace pintpot
