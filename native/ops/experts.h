// The mixture of experts, routed here. The shared expert is one more expert, chosen by all.
#pragma once

#include "ops/mixture.h"

namespace pintpot {

class ExpertsOp : public Op {
 public:
  // `logits` and `shared_gate` are the routers' results on x.
  ExpertsOp(Recording& recording, const Value& total, const Value& x, const Value& logits,
            const Value& shared_gate, int used, const FeedForward& routed,
            const FeedForward& shared);

  const char* name() const override { return "experts"; }
  void run(const Step& step) override;

 private:
  void route(int row, Choice* choices) const;

  const Value &total_, &x_, &logits_, &shared_gate_;
  const int experts_, used_;
  Mixture mixture_;
};

}  // namespace pintpot
