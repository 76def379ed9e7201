// Top-k, top-p and min-p sampling from one row of logits, without sorting the vocabulary.
#pragma once

#include <span>
#include <vector>

#include "kernels/logits.h"

namespace pintpot {

struct Candidate {
  float logit;
  int id;

  // Best first. Of equals, the lowest id comes first.
  bool operator<(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

struct SamplingParams {
  double temperature;  // 0 is greedy
  int top_k;           // 0 is off
  double top_p, min_p;
};

// A row of logits, and the highest in each block of it. The row must not change meanwhile.
class RowSampler {
 public:
  RowSampler(const LogitKernels& kernels, std::span<const float> logits);

  // NaN if any logit is. The rest may be called only if this is finite.
  float peak() const { return peak_; }
  // Banned tokens are left out.
  std::vector<Candidate> top_k(int count) const;
  double logsumexp() const;
  // The same logits and `uniform`, from 0 to below 1, always give the same token.
  int sample(const SamplingParams&, double uniform) const;

 private:
  struct Sums {
    double all = 0, before = 0;
  };

  std::span<const float> block(int index) const;
  int argmax() const;
  Sums sum_exp(Candidate cut) const;  // at temperature 1
  int sample_before(Candidate cut, double temperature, uint64_t& random) const;
  int sample_top_k(const SamplingParams&, float floor, double uniform) const;

  const LogitKernels& kernels_;
  std::span<const float> logits_;
  std::vector<float> highest_;
  float peak_;
};

}  // namespace pintpot
