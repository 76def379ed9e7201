#include "ops/project.h"

#include "ops/importance.h"
#include "ops/rowwise.h"

namespace pintpot {

// An odd number of grains is one run of the matvec's streams.
int next_task_rows(int rows_left, size_t row_bytes, size_t bytes_left, int threads) {
  const size_t bytes = std::clamp<size_t>(bytes_left / (2 * threads), 16 << 10, 1 << 20);
  return std::min(rows_left, (int(bytes / row_bytes) / kRowGrain | 1) * kRowGrain);
}

ProjectOp::ProjectOp(Recording& recording, const Value& x, std::vector<Target> targets,
                     bool accumulate)
    : x_(x), targets_(std::move(targets)), accumulate_(accumulate) {
  for (const auto& [weight, out] : targets_) {
    weight.expect(1, out->width, x.width);
    expect_shape(*out, weight.rows(), x.per_output);
    formats_.add_reader(weight);
  }
  quantized_ = recording.shared.take<uint8_t>(x.max_rows(recording.capacity), formats_.row_bytes());
  operands_ = recording.shared.take<Operand>(x.max_rows(recording.capacity), targets_.size());
  matmul_scratch_ = recording.local.take<uint8_t>(matmul_scratch_bytes(x.width));
}

// A task of a quantised matrix takes as many tokens as stay in L3, so that a row is seldom unpacked
// twice, and its rows shrink as the job ends. Matrices of floats need no unpacking and are mostly
// small, so they get smaller tasks.
void ProjectOp::plan_gemm(const RowSet& rows, int threads) {
  constexpr int kFloatTokens = 96, kMostPanels = 8;
  const int count = rows.count - rows.short_count;
  if (count == 0) return;
  const int cached_tokens = std::max<int>(256, (9 << 19) / quantized_bytes(x_.width));
  const int passes = divide_up(count, cached_tokens);
  int64_t rows_left = 0;
  for (const Target& target : targets_) {
    if (!target.weight.type().is_float()) rows_left += int64_t(passes) * target.weight.rows();
  }
  for (int target = 0; target < int(targets_.size()); ++target) {
    const Weight& weight = targets_[target].weight;
    const bool floats = weight.type().is_float();
    const int tokens = floats ? kFloatTokens : divide_up(count, passes);
    for (int token = rows.short_count; token < rows.count; token += tokens) {
      for (int row = 0, end; row < weight.rows(); row = end) {
        const int pairs = std::min<int64_t>(rows_left / (4 * threads * kGemmRows), kMostPanels / 2);
        end = std::min(row + kGemmRows * (floats || !pairs ? 1 : 2 * pairs), weight.rows());
        tasks_.push_back({target, row, end, kGemm, token, std::min(token + tokens, rows.count)});
        if (!floats) rows_left -= end - row;
      }
    }
  }
}

void ProjectOp::plan_matvec(const RowSet& rows, int threads) {
  if (rows.short_count == 0) return;
  size_t bytes_left = 0;
  for (const Target& target : targets_) {
    bytes_left += target.weight.rows() * target.weight.matrix().row_bytes;
  }
  for (int target = 0; target < int(targets_.size()); ++target) {
    const Matrix matrix = targets_[target].weight.matrix();
    for (int row = 0, height; row < matrix.rows; row += height) {
      height = next_task_rows(matrix.rows - row, matrix.row_bytes, bytes_left, threads);
      tasks_.push_back({target, row, row + height, kMatvec, 0, rows.short_count});
      bytes_left -= height * matrix.row_bytes;
    }
  }
}

void ProjectOp::run(const Step& step) {
  const RowSet& rows = step.rows_of(x_);
  Operand* operands = operands_.in(step.shared);
  step.pool.for_rows(rows.count, [&](int row, int thread) {
    const Activations x = {x_.row(row), quantized_.in(step.shared) + row * formats_.row_bytes()};
    const Path path = rows.path_of(row);
    formats_.convert(step.kernels, path, x, matmul_scratch_.in(step.local[thread]));
    for (size_t i = 0; i < targets_.size(); ++i) {
      operands[i * rows.count + row] = {formats_.input(targets_[i].weight, path, x),
                                        targets_[i].out->row(row)};
    }
  });
  for (const Target& target : targets_) {
    add_importance(step.pool, target.weight, [&](auto add) {
      for (int row = 0; row < rows.count; ++row) add(ImportanceInput{0, x_.row(row)});
    });
  }

  tasks_.clear();
  plan_gemm(rows, step.pool.threads());
  plan_matvec(rows, step.pool.threads());
  step.pool.run(int(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    const Weight& weight = targets_[task.target].weight;
    weight.type().multiply[task.path](
        {weight.matrix(), task.first_row, task.end_row,
         operands + size_t(task.target) * rows.count + task.first_token,
         task.end_token - task.first_token, accumulate_, matmul_scratch_.in(step.local[thread])});
    for (int token = task.first_token; weight.has_bias() && token < task.end_token; ++token) {
      weight.add_bias(step.kernels, 0, task.first_row, task.end_row, 1,
                      targets_[task.target].out->row(token));
    }
  });
}

}  // namespace pintpot
