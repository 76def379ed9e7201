// Collects an importance matrix: the sum of the squared inputs to each column of a matrix.
#pragma once

#include "ops/weight.h"

namespace pintpot {

struct ImportanceInput {
  int matrix;  // of the stack
  const float* input;
  float factor = 1;  // on the input
};

// `each_input` calls its argument with every input to the weight, once for each task. A task owns
// some columns, so the sums do not depend on the threads.
void add_importance(ThreadPool& pool, const Weight& weight, const auto& each_input) {
  const Importance* importance = weight.importance();
  if (!importance) return;
  constexpr int kTaskColumns = 256;
  pool.run(divide_up(weight.columns(), kTaskColumns), [&](int task, int) {
    const int first = task * kTaskColumns, end = std::min(first + kTaskColumns, weight.columns());
    each_input([&](const ImportanceInput& use) {
      double* sums = &importance->squares[size_t(use.matrix) * weight.columns()];
      for (int i = first; i < end; ++i) {
        const float value = use.input[i] * use.factor;
        sums[i] += value * value;
      }
      if (task == 0) ++importance->uses[use.matrix];
    });
  });
}

}  // namespace pintpot
