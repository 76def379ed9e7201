// The mixture of experts: route, group the tokens by expert, then one job for every gate and up
// matrix and one for every down matrix. The shared expert is one more expert, chosen by all.
#pragma once

#include "ops/weight.h"

namespace pintpot {

struct FeedForward {
  Weight gate, up, down;

  int width() const { return gate.rows(); }
};

class ExpertsOp : public Op {
 public:
  // `logits` and `shared_gate` are the routers' results on x.
  ExpertsOp(Recording& recording, const Value& total, const Value& x, const Value& logits,
            const Value& shared_gate, int used, const FeedForward& routed,
            const FeedForward& shared);

  const char* name() const override { return "experts"; }
  void run(const Step& step) override;

 private:
  // One token's use of one expert.
  struct Choice {
    int expert, row;
    float share;
  };
  // A run of the sorted choices, with one expert and one path.
  struct Group {
    int expert, first, count;
    Path path;
  };
  struct Task {
    int group, first_row, end_row;
  };

  const FeedForward& block_of(int expert) const { return expert < experts_ ? routed_ : shared_; }
  Matrix matrix_of(const Weight& weight, int expert) const {
    return weight.matrix(expert < experts_ ? expert : 0);
  }
  Activations input(const Step& step, int row) const;
  float* inner(const Step& step, int choice) const;
  uint8_t* quantized_inner(const Step& step, int choice) const;

  void route(int row, Choice* choices) const;
  void group(const Step& step, const RowSet& rows);
  void plan_expansion(int threads);
  void expand(const Step& step, const Task& task, uint8_t* local) const;
  void contract(const Step& step, int first_row, int end_row, uint8_t* local) const;

  const Value &total_, &x_, &logits_, &shared_gate_;
  const int experts_, used_;
  const FeedForward routed_, shared_;
  const int width_;
  Region<Choice> chosen_, sorted_;
  Region<uint8_t> quantized_, quantized_inner_, product_scratch_;
  Region<float> inner_, halves_;
  std::vector<int> starts_;
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
};

}  // namespace pintpot
