// The last tokens of one request, and how often each occurs among them.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "kernels/logits.h"

namespace pintpot {

// Tokens must be below the vocabulary's size, which is also that of the logits.
class PenaltyWindow {
 public:
  PenaltyWindow(int vocab_size, size_t size, Penalties penalties)
      : size_(size), penalties_(penalties), seen_(size ? vocab_size : 0) {}

  void add(int token) {
    if (!size_) return;
    tokens_.push_back(token);
    ++seen_[token];
    if (tokens_.size() > size_) {
      --seen_[tokens_.front()];
      tokens_.pop_front();
    }
  }

  const std::deque<int32_t>& tokens() const { return tokens_; }

  void apply(const LogitKernels& kernels, std::span<float> logits) {
    if (tokens_.size() > logits.size() / kSparse) {
      return kernels.penalize(logits.data(), seen_.data(), logits.size(), penalties_);
    }
    // A count is negative from a token's first occurrence until all have been passed.
    for (int token : tokens_) {
      if (seen_[token] < 0) continue;
      kernels.penalize(&logits[token], &seen_[token], 1, penalties_);
      seen_[token] = -seen_[token];
    }
    for (int token : tokens_) seen_[token] = __builtin_fabsf(seen_[token]);
  }

 private:
  // One token on its own costs about as much as this many in a pass over all.
  static constexpr size_t kSparse = 256;

  size_t size_;
  Penalties penalties_;
  std::vector<float> seen_;
  std::deque<int32_t> tokens_;
};

}  // namespace pintpot
