#include "ops/experts.h"

#include <cmath>

#include "ops/rowwise.h"

namespace pintpot {

ExpertsOp::ExpertsOp(Recording& recording, const Value& total, const Value& x, const Value& logits,
                     const Value* shared_gate, int used, const FeedForward& routed,
                     const std::optional<FeedForward>& shared, const std::vector<float>& scales)
    : total_(total),
      x_(x),
      logits_(logits),
      shared_gate_(shared_gate),
      experts_(logits.width),
      used_(std::clamp(used, 1, experts_)),
      scales_(scales),
      moe_(recording.shared, recording.local, routed, shared,
           {x.max_rows(recording.capacity), used_ + bool(shared), true}) {
  require(used == used_, "it uses too many experts");
  require(scales.empty() || scales.size() == size_t(experts_), "its experts' scales do not match");
  routed.gate.expect(experts_, routed.width(), x.width);
  expect_shape(total, x.width, x.per_output);
  expect_shape(logits, experts_, x.per_output);
  if (shared) expect_shape(*shared_gate, 1, x.per_output);
}

// An insertion sort of the best few. Even with NaN logits it picks `used_` different experts.
void ExpertsOp::route(int row, Choice* choices) const {
  const float* logits = logits_.row(row);
  for (int expert = 0; expert < experts_; ++expert) {
    int at = std::min(expert, used_);
    for (; at > 0 && logits[expert] > choices[at - 1].topk_weight; --at) {
      if (at < used_) choices[at] = choices[at - 1];
    }
    if (at < used_) choices[at] = {expert, row, logits[expert]};
  }
  const float highest = choices[0].topk_weight;
  float total = 0;
  for (int i = 0; i < used_; ++i)
    total += choices[i].topk_weight = std::exp(choices[i].topk_weight - highest);
  for (int i = 0; i < used_; ++i) choices[i].topk_weight /= total;
  for (int i = 0; i < used_ && !scales_.empty(); ++i) {
    choices[i].topk_weight *= scales_[choices[i].expert];
  }
  if (shared_gate_) choices[used_] = {experts_, row, 1 / (1 + std::exp(-*shared_gate_->row(row)))};
}

void ExpertsOp::run(const Step& step) {
  moe_.run(step, step.rows_of(x_), x_.data, total_.data,
           [&](int row, Choice* choices) { route(row, choices); });
}

}  // namespace pintpot
