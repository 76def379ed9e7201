// Several matrices times one input, as one job.
#pragma once

#include "ops/activations.h"

namespace pintpot {

// The rows for the next task, when `rows_left` remain in this matrix and `bytes_left` in the job.
// Tasks shrink as the job ends: long ones stream best, and short ones let threads end together.
int next_task_rows(int rows_left, size_t row_bytes, size_t bytes_left, int threads);

class ProjectOp : public Op {
 public:
  struct Target {
    Weight weight;
    const Value* out;
  };

  ProjectOp(Recording& recording, const Value& x, std::vector<Target> targets, bool accumulate);

  const char* name() const override { return "project"; }
  void run(const Step& step) override;

 private:
  struct Task {
    int target, first_row, end_row;
    Path path;
    int first_token, end_token;
  };

  void plan_gemm(const RowSet& rows, int threads);
  void plan_matvec(const RowSet& rows, int threads);

  const Value& x_;
  const std::vector<Target> targets_;
  const bool accumulate_;
  InputFormats formats_;
  Region<uint8_t> quantized_, matmul_scratch_;
  Region<Operand> operands_;
  std::vector<Task> tasks_;
};

}  // namespace pintpot
