#include "ops/experts.h"

#include <cmath>
#include <utility>

#include "ops/project.h"
#include "ops/rowwise.h"

namespace pintpot {
namespace {

// Past this many tokens, unpacking the expert again costs little, and the work splits more evenly.
constexpr int kGroupTokens = 128;

void expect_block(const FeedForward& block, int count, int hidden) {
  block.gate.expect(count, block.width(), hidden);
  block.up.expect(count, block.width(), hidden);
  block.down.expect(count, hidden, block.width());
}

// Each expert's rows start somewhere new, where no prefetcher is looking.
void prefetch_rows(const Matrix& matrix, int first_row, int end_row) {
  const size_t bytes = std::min<size_t>((end_row - first_row) * matrix.row_bytes, 2048);
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(matrix.data + first_row * matrix.row_bytes + at);
  }
}

}  // namespace

ExpertsOp::ExpertsOp(Recording& recording, const Value& total, const Value& x, const Value& logits,
                     const Value& shared_gate, int used, const FeedForward& routed,
                     const FeedForward& shared)
    : total_(total),
      x_(x),
      logits_(logits),
      shared_gate_(shared_gate),
      experts_(logits.width),
      used_(used),
      routed_(routed),
      shared_(shared),
      width_(std::max(routed.width(), shared.width())) {
  expect_shape(total, x.width, x.per_output);
  expect_shape(logits, experts_, x.per_output);
  expect_shape(shared_gate, 1, x.per_output);
  expect_block(routed, experts_, x.width);
  expect_block(shared, 1, x.width);
  const size_t rows = x.most_rows(recording.capacity), choices = rows * (size_t(used) + 1);
  require(used > 0 && used <= experts_ && choices < 1 << 30, "it uses too many experts");

  chosen_ = recording.shared.take<Choice>(choices);
  sorted_ = recording.shared.take<Choice>(choices);
  quantized_ = recording.shared.take<uint8_t>(rows, quantized_bytes(x.width));
  inner_ = recording.shared.take<float>(choices, width_);
  quantized_inner_ = recording.shared.take<uint8_t>(choices, quantized_bytes(width_));
  halves_ = recording.local.take<float>(2 * kGroupTokens, width_);
  product_scratch_ =
      recording.local.take<uint8_t>(product_scratch_bytes(std::max(x.width, width_)));
}

Activations ExpertsOp::input(const Step& step, int row) const {
  return {x_.row(row), quantized_.in(step.shared) + row * quantized_bytes(x_.width)};
}

float* ExpertsOp::inner(const Step& step, int choice) const {
  return inner_.in(step.shared) + size_t(choice) * width_;
}

uint8_t* ExpertsOp::quantized_inner(const Step& step, int choice) const {
  return quantized_inner_.in(step.shared) + choice * quantized_bytes(width_);
}

// An insertion sort of the best few. Even with NaN logits it picks `used_` different experts.
void ExpertsOp::route(int row, Choice* choices) const {
  const float* logits = logits_.row(row);
  for (int expert = 0; expert < experts_; ++expert) {
    int at = std::min(expert, used_);
    for (; at > 0 && logits[expert] > choices[at - 1].share; --at) choices[at] = choices[at - 1];
    if (at < used_) choices[at] = {expert, row, logits[expert]};
  }
  const float highest = choices[0].share;
  float total = 0;
  for (int i = 0; i < used_; ++i) total += choices[i].share = std::exp(choices[i].share - highest);
  for (int i = 0; i < used_; ++i) choices[i].share /= total;
  choices[used_] = {experts_, row, 1 / (1 + std::exp(-*shared_gate_.row(row)))};
}

// A counting sort by expert, for each path.
void ExpertsOp::group(const Step& step, const RowSet& rows) {
  const Choice* chosen = chosen_.in(step.shared);
  groups_.clear();
  for (Path path : {kLong, kShort}) {
    const int first = rows.first(path) * (used_ + 1), end = rows.end(path) * (used_ + 1);
    if (first == end) continue;
    starts_.assign(experts_ + 1, 0);
    for (int i = first; i < end; ++i) ++starts_[chosen[i].expert];
    for (int expert = 0, at = first; expert <= experts_; ++expert) {
      const int count = std::exchange(starts_[expert], at);
      for (int done = 0; done < count; done += kGroupTokens) {
        groups_.push_back({expert, at + done, std::min(kGroupTokens, count - done), path});
      }
      at += count;
    }
    for (int i = first; i < end; ++i)
      sorted_.in(step.shared)[starts_[chosen[i].expert]++] = chosen[i];
  }
}

void ExpertsOp::plan_expansion(int threads) {
  auto row_cost = [&](const Group& group) {
    return 2 * block_of(group.expert).gate.matrix().row_bytes;
  };
  size_t bytes_left = 0;
  for (const Group& group : groups_) bytes_left += row_cost(group) * block_of(group.expert).width();
  tasks_.clear();
  for (int index = 0; index < int(groups_.size()); ++index) {
    const size_t row_bytes = row_cost(groups_[index]);
    const int rows = block_of(groups_[index].expert).width();
    for (int row = 0, height; row < rows; row += height) {
      height = next_task_rows(rows - row, row_bytes, bytes_left, threads);
      tasks_.push_back({index, row, row + height});
      bytes_left -= height * row_bytes;
    }
  }
}

// inner = share * silu(gate . x) * (up . x). With the share in here, `contract` only has to add.
void ExpertsOp::expand(const Step& step, const Task& task, uint8_t* local) const {
  const Group& group = groups_[task.group];
  const FeedForward& block = block_of(group.expert);
  const Choice* choices = sorted_.in(step.shared) + group.first;
  float *gates = halves_.in(local), *ups = gates + size_t(group.count) * width_;
  Operand operands[kGroupTokens];
  for (auto [weight, out] : {std::pair{&block.gate, gates}, {&block.up, ups}}) {
    prefetch_rows(matrix_of(*weight, group.expert), task.first_row, task.end_row);
    for (int i = 0; i < group.count; ++i) {
      operands[i] = {input(step, choices[i].row).for_weight(*weight), out + size_t(i) * width_};
    }
    weight->type().multiply[group.path]({matrix_of(*weight, group.expert), task.first_row,
                                         task.end_row, operands, group.count, false,
                                         product_scratch_.in(local)});
  }
  const int height = task.end_row - task.first_row;
  for (int i = 0; i < group.count; ++i) {
    const size_t at = size_t(i) * width_ + task.first_row;
    step.kernels.scale_and_gate(ups + at, choices[i].share, nullptr, height, ups + at);
    step.kernels.swiglu(gates + at, ups + at, height,
                        inner(step, group.first + i) + task.first_row);
  }
}

// One thread owns these columns of the total, and adds the experts to it in the order of their
// numbers, so a token's sum depends neither on the threads nor on the other tokens.
void ExpertsOp::contract(const Step& step, int first_row, int end_row, uint8_t* local) const {
  auto down_of = [&](const Group& group) {
    return matrix_of(block_of(group.expert).down, group.expert);
  };
  Operand operands[kGroupTokens];
  for (const Group& group : groups_) {
    if (&group != &groups_.back()) prefetch_rows(down_of((&group)[1]), first_row, end_row);
    const Weight& down = block_of(group.expert).down;
    for (int i = 0; i < group.count; ++i) {
      const int choice = group.first + i;
      const Activations x = {inner(step, choice), quantized_inner(step, choice)};
      operands[i] = {x.for_weight(down), total_.row(sorted_.in(step.shared)[choice].row)};
    }
    down.type().multiply[group.path]({down_of(group), first_row, end_row, operands, group.count,
                                      true, product_scratch_.in(local)});
  }
}

void ExpertsOp::run(const Step& step) {
  const RowSet& rows = step.rows_of(x_);
  if (rows.count == 0) return;
  step.pool.for_rows(rows.count, [&](int row, int) {
    route(row, chosen_.in(step.shared) + row * (used_ + 1));
    // A width that is not whole groups has only matrices of floats.
    if (x_.width % kGroup) return;
    step.kernels.quantize[rows.path_of(row)](x_.row(row), x_.width, input(step, row).quantized);
  });
  group(step, rows);

  const int threads = step.pool.threads();
  plan_expansion(threads);
  step.pool.run(int(tasks_.size()),
                [&](int index, int thread) { expand(step, tasks_[index], step.local[thread]); });

  auto quantize_group = [&](int index, int) {
    const Group& group = groups_[index];
    const Weight& down = block_of(group.expert).down;
    if (down.type().is_float()) return;
    for (int i = group.first; i < group.first + group.count; ++i) {
      step.kernels.quantize[group.path](inner(step, i), down.columns(), quantized_inner(step, i));
    }
  };
  step.pool.for_rows(int(groups_.size()), quantize_group, 16);

  // Whole cache lines of the total, and whole tiles, for each thread.
  constexpr int kGrain = 4 * kRowGrain;
  tasks_.clear();
  for (int row = 0, height; row < x_.width; row += height) {
    height = std::clamp((x_.width - row) / (2 * threads * kGrain), 1, 8) * kGrain;
    tasks_.push_back({0, row, std::min(row + height, x_.width)});
  }
  step.pool.run(int(tasks_.size()), [&](int index, int thread) {
    contract(step, tasks_[index].first_row, tasks_[index].end_row, step.local[thread]);
  });
}

}  // namespace pintpot
