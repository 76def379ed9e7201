// The mixture of experts, routed here. A shared expert is one more expert, chosen by all.
#pragma once

#include "ops/fused_moe.h"

namespace pintpot {

class ExpertsOp : public Op {
 public:
  // `logits` and `shared_gate` are the routers' results. The second comes only with `shared`.
  ExpertsOp(Recording& recording, const Value& total, const Value& x, const Value& logits,
            const Value* shared_gate, int used, const FeedForward& routed,
            const std::optional<FeedForward>& shared, const std::vector<float>& scales);

  const char* name() const override { return "experts"; }
  void run(const Step& step) override;

 private:
  void route(int row, Choice* choices) const;

  const Value &total_, &x_, &logits_;
  const Value* const shared_gate_;
  const int experts_, used_;
  const std::vector<float> scales_;  // of each expert's weight, or empty
  FusedMoe moe_;
};

}  // namespace pintpot
