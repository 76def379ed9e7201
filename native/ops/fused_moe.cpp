#include "ops/fused_moe.h"

#include <utility>

#include "ops/importance.h"
#include "ops/project.h"

namespace pintpot {
namespace {

// Past this many tokens, unpacking the expert again costs little, and the work splits more evenly.
constexpr int kGroupTokens = 256;
constexpr int kLineFloats = 16;

void expect_block(const FeedForward& block, int count, int hidden) {
  block.gate.expect(count, block.width(), hidden);
  block.up.expect(count, block.width(), hidden);
  block.down.expect(count, hidden, block.width());
}

const uint8_t* row_of(const Matrix& matrix, int row) {
  return matrix.data + row * matrix.row_bytes;
}

// Each expert's rows start somewhere new, where no prefetcher is looking.
void prefetch_rows(const Matrix& matrix, int first_row, int end_row) {
  const size_t bytes = std::min<size_t>((end_row - first_row) * matrix.row_bytes, 2048);
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(row_of(matrix, first_row) + at);
  }
}

}  // namespace

FusedMoe::FusedMoe(ArenaLayout& shared, ArenaLayout& local, const FeedForward& routed,
                   const std::optional<FeedForward>& shared_expert, const Options& options)
    : routed_(routed),
      shared_(shared_expert),
      options_(options),
      width_(std::max(routed.width(), shared_ ? shared_->width() : 0)) {
  expect_block(routed, experts(), hidden());
  if (shared_) expect_block(*shared_, 1, hidden());
  for (int expert = experts() - 1; expert < experts() + bool(shared_); ++expert) {
    input_formats_.add_reader(block_of(expert).gate);
    input_formats_.add_reader(block_of(expert).up);
    down_formats_[expert == experts()].add_reader(block_of(expert).down);
  }
  down_input_bytes_ = std::max(down_formats_[0].row_bytes(), down_formats_[1].row_bytes());
  const size_t rows = options.max_rows, choices = rows * options.choices_per_row;
  require(choices < 1 << 30, "it uses too many experts");
  const size_t groups = std::min(choices, 2 * size_t(experts() + 1) + choices / kGroupTokens);
  const size_t tasks = groups * divide_up(width_, kRowGrain) + divide_up(hidden(), kLineFloats);
  require(tasks < 1 << 30, "its experts are too large");

  chosen_ = shared.take<Choice>(choices);
  sorted_ = shared.take<Choice>(choices);
  starts_ = shared.take<int>(experts() + 1);
  groups_ = shared.take<Group>(groups);
  tasks_ = shared.take<Task>(tasks);
  quantized_[kMatvec] = quantized_[kGemm] = shared.take<uint8_t>(rows, input_formats_.row_bytes());
  if (options.few_tokens)
    quantized_[kGemm] = shared.take<uint8_t>(rows, input_formats_.row_bytes());
  intermediate_ = shared.take<float>(choices, width_);
  down_inputs_ = shared.take<uint8_t>(choices, down_input_bytes_);
  gate_up_ = local.take<float>(2 * kGroupTokens, width_);
  matmul_scratch_ = local.take<uint8_t>(matmul_scratch_bytes(std::max(hidden(), width_)));
}

Activations FusedMoe::input(const Workspace& work, int row, Path path) const {
  return {x_ + size_t(row) * hidden(),
          quantized_[path].in(work.shared) + row * input_formats_.row_bytes()};
}

float* FusedMoe::intermediate(const Workspace& work, int choice) const {
  return intermediate_.in(work.shared) + size_t(choice) * width_;
}

uint8_t* FusedMoe::down_input(const Workspace& work, int choice) const {
  return down_inputs_.in(work.shared) + choice * down_input_bytes_;
}

void FusedMoe::quantize_input(const Workspace& work, int row, Path path, uint8_t* local) const {
  input_formats_.convert(work.kernels, path, input(work, row, path), matmul_scratch_.in(local));
  if (path == kGemm && options_.few_tokens) quantize_input(work, row, kMatvec, local);
}

// A counting sort by expert, for each path.
std::span<FusedMoe::Group> FusedMoe::group(const Workspace& work, const RowSet& rows) const {
  Group *const groups = groups_.in(work.shared), *next = groups;
  int* const starts = starts_.in(work.shared);
  int at = 0;
  for (Path path : {kGemm, kMatvec}) {
    const std::span chosen(chosen_.in(work.shared) + rows.first(path) * options_.choices_per_row,
                           chosen_.in(work.shared) + rows.end(path) * options_.choices_per_row);
    if (chosen.empty()) continue;
    std::fill_n(starts, experts() + 1, 0);
    for (const Choice& choice : chosen) {
      if (choice.expert != Choice::kSkipped) ++starts[choice.expert];
    }
    for (int expert = 0; expert <= experts(); ++expert) {
      for (int left = std::exchange(starts[expert], at), count; left > 0; left -= count) {
        count = divide_up(left, divide_up(left, kGroupTokens));
        const Path taken = count <= options_.few_tokens ? kMatvec : path;
        *next++ = {expert, at, count, taken, block_of(expert).width()};
        at += count;
      }
    }
    for (const Choice& choice : chosen) {
      if (choice.expert == Choice::kSkipped) continue;
      sorted_.in(work.shared)[starts[choice.expert]++] = choice;
    }
  }
  return {groups, next};
}

int FusedMoe::plan_gate_up(std::span<const Group> groups, int threads, Task* tasks) const {
  auto row_cost = [&](const Group& group) {
    return 2 * block_of(group.expert).gate.matrix().row_bytes;
  };
  size_t bytes_left = 0;
  for (const Group& group : groups) bytes_left += row_cost(group) * block_of(group.expert).width();
  int count = 0;
  for (int index = 0; index < int(groups.size()); ++index) {
    const size_t row_bytes = row_cost(groups[index]);
    const int rows = block_of(groups[index].expert).width();
    for (int row = 0, height; row < rows; row += height) {
      height = next_task_rows(rows - row, row_bytes, bytes_left, threads);
      if (groups[index].path == kGemm) {
        height = std::min(rows - row, divide_up(height, kGemmRows) * kGemmRows);
      }
      tasks[count++] = {index, row, row + height};
      bytes_left -= height * row_bytes;
    }
  }
  return count;
}

// Whole cache lines of the total for each thread, and whole panels if the GEMM has any rows. Down
// rows are short, so decode's tasks start large, and shrink only as far as gives each thread two.
int FusedMoe::plan_down(const RowSet& rows, int threads, Task* tasks) const {
  const int fewest = std::min(divide_up(hidden(), 2 * threads * kLineFloats), 5);
  int count = 0;
  for (int row = 0, height; row < hidden(); row += height) {
    const int left = hidden() - row;
    height = rows.count > rows.short_count
                 ? std::clamp(left / (2 * threads * kGemmRows), 1, 6) * kGemmRows
                 : std::max(2 * left / (3 * threads * kLineFloats) | 1, fewest) * kLineFloats;
    tasks[count++] = {0, row, std::min(row + height, hidden())};
  }
  return count;
}

// intermediate = routing weight * glu(gate . x, up . x), so that `run_down` only has to add.
void FusedMoe::run_gate_up(const Workspace& work, Group& group, const Task& task,
                           uint8_t* local) const {
  const FeedForward& block = block_of(group.expert);
  const Choice* choices = sorted_.in(work.shared) + group.first;
  float *gates = gate_up_.in(local), *ups = gates + size_t(group.count) * width_;
  Operand operands[kGroupTokens];
  for (auto [weight, out] : {std::pair{&block.gate, gates}, {&block.up, ups}}) {
    prefetch_rows(matrix_of(*weight, group.expert), task.first_row, task.end_row);
    for (int i = 0; i < group.count; ++i) {
      const Activations x = input(work, choices[i].row, group.path);
      operands[i] = {input_formats_.input(*weight, group.path, x), out + size_t(i) * width_};
    }
    const uint8_t* up = row_of(matrix_of(block.up, group.expert), task.first_row);
    weight->type().multiply[group.path]({matrix_of(*weight, group.expert), task.first_row,
                                         task.end_row, operands, group.count, false,
                                         matmul_scratch_.in(local), out == gates ? up : nullptr});
    for (int i = 0; weight->has_bias() && i < group.count; ++i) {
      weight->add_bias(work.kernels, index_of(group.expert), task.first_row, task.end_row, 1,
                       operands[i].output);
    }
  }
  const int height = task.end_row - task.first_row;
  for (int i = 0; i < group.count; ++i) {
    const size_t at = size_t(i) * width_ + task.first_row;
    work.kernels.glu(block.glu, gates + at, ups + at, choices[i].topk_weight, height,
                     intermediate(work, group.first + i) + task.first_row);
  }

  // Whoever finishes a group quantises it, which saves a job between the two.
  if (block.down.type().input[group.path] == kFloats) return;
  if (__atomic_sub_fetch(&group.rows_left, height, __ATOMIC_ACQ_REL) > 0) return;
  for (int i = group.first; i < group.first + group.count; ++i) {
    down_formats_[group.expert == experts()].convert(work.kernels, group.path,
                                                     {intermediate(work, i), down_input(work, i)},
                                                     matmul_scratch_.in(local));
  }
}

// One thread owns these columns of the total, and adds the experts to it in the order of their
// numbers, so a token's sum depends neither on the threads nor on the other tokens.
void FusedMoe::run_down(const Workspace& work, std::span<const Group> groups, const Task& task,
                        uint8_t* local) const {
  auto down_of = [&](const Group& group) {
    return matrix_of(block_of(group.expert).down, group.expert);
  };
  if (!groups.empty()) prefetch_rows(down_of(groups.front()), task.first_row, task.end_row);
  Operand operands[kGroupTokens];
  for (const Group& group : groups) {
    const Matrix next = down_of(&group == &groups.back() ? group : (&group)[1]);
    prefetch_rows(next, task.first_row, task.end_row);
    const InputFormats& formats = down_formats_[group.expert == experts()];
    const Weight& down = block_of(group.expert).down;
    for (int i = 0; i < group.count; ++i) {
      const int choice = group.first + i;
      const Activations x = {intermediate(work, choice), down_input(work, choice)};
      const size_t row = sorted_.in(work.shared)[choice].row;
      operands[i] = {formats.input(down, group.path, x), total_ + row * hidden()};
    }
    down.type().multiply[group.path]({down_of(group), task.first_row, task.end_row, operands,
                                      group.count, true, matmul_scratch_.in(local),
                                      row_of(next, task.first_row)});
    for (int i = 0; down.has_bias() && i < group.count; ++i) {
      down.add_bias(work.kernels, index_of(group.expert), task.first_row, task.end_row,
                    sorted_.in(work.shared)[group.first + i].topk_weight, operands[i].output);
    }
  }
}

// The down matrices' inputs count without the routing weight, as the model's definition has them.
void FusedMoe::record_importance(const Workspace& work, std::span<const Group> groups) const {
  for (int last = experts() - 1; last < experts() + bool(shared_); ++last) {
    const FeedForward& block = block_of(last);
    for (const Weight* weight : {&block.gate, &block.up, &block.down}) {
      add_importance(work.pool, *weight, [&](auto add) {
        for (const Group& group : groups) {
          if (&block_of(group.expert) != &block) continue;
          for (int i = group.first; i < group.first + group.count; ++i) {
            const auto [expert, row, topk_weight] = sorted_.in(work.shared)[i];
            if (weight != &block.down) {
              add(ImportanceInput{expert % experts(), input(work, row, group.path).floats});
            } else if (topk_weight > 1e-20f) {
              add(ImportanceInput{expert % experts(), intermediate(work, i), 1 / topk_weight});
            }
          }
        }
      });
    }
  }
}

void FusedMoe::combine(const Workspace& work, const RowSet& rows) const {
  const std::span<Group> groups = group(work, rows);
  auto clear = [&](int first, int end) {
    if (options_.accumulate) return;
    for (size_t row = 0; row < size_t(rows.count); ++row) {
      std::fill_n(total_ + row * hidden() + first, end - first, 0.f);
    }
  };
  if (groups.empty()) return clear(0, hidden());

  const int threads = work.pool.threads();
  Task* const tasks = tasks_.in(work.shared);
  work.pool.run(plan_gate_up(groups, threads, tasks), [&](int index, int thread) {
    run_gate_up(work, groups[tasks[index].group], tasks[index], work.local[thread]);
  });
  record_importance(work, groups);
  work.pool.run(plan_down(rows, threads, tasks), [&](int index, int thread) {
    clear(tasks[index].first_row, tasks[index].end_row);
    run_down(work, groups, tasks[index], work.local[thread]);
  });
}

}  // namespace pintpot
