// The experts' matmuls, given the routing: group the tokens by expert, then run one job for all
// gate and up matrices, and one for all down matrices.
#pragma once

#include <optional>

#include "ops/activations.h"

namespace pintpot {

struct FeedForward {
  Weight gate, up, down;
  Glu glu = {};

  int width() const { return gate.rows(); }
};

// One token's use of one expert. The shared expert's number follows the routed ones'.
struct Choice {
  static constexpr int kSkipped = -1;

  int expert, row;
  float topk_weight;
};

class FusedMoe {
 public:
  struct Options {
    int max_rows, choices_per_row;
    bool accumulate;  // add to the total, or overwrite it
    // An expert with no more GEMM rows than this takes them through the matvec, as unpacking it
    // would not pay. Unless this is 0, a token's bits depend on the other tokens.
    int few_tokens = 0;
  };

  // Checks the shapes, and takes its scratch space from `shared` and `local`.
  FusedMoe(ArenaLayout& shared, ArenaLayout& local, const FeedForward& routed,
           const std::optional<FeedForward>& shared_expert, const Options& options);

  int hidden() const { return routed_.gate.columns(); }
  int experts() const { return routed_.gate.count(); }

  // `x` and `total` are [rows][hidden]. route(row, choices) writes one row's choices.
  template <class Route>
  void run(const Workspace& work, const RowSet& rows, const float* x, float* total,
           const Route& route) {
    x_ = x;
    total_ = total;
    work.pool.for_rows(rows.count, [&](int row, int thread) {
      route(row, chosen_.in(work.shared) + row * options_.choices_per_row);
      quantize_input(work, row, rows.path_of(row), work.local[thread]);
    });
    combine(work, rows);
  }

 private:
  // A run of the sorted choices, with one expert and one path.
  struct alignas(64) Group {
    int expert, first, count;
    Path path;
    int rows_left;
  };
  struct Task {
    int group, first_row, end_row;
  };

  const FeedForward& block_of(int expert) const { return expert < experts() ? routed_ : *shared_; }
  int index_of(int expert) const { return expert < experts() ? expert : 0; }
  Matrix matrix_of(const Weight& weight, int expert) const {
    return weight.matrix(index_of(expert));
  }
  Activations input(const Workspace& work, int row, Path path) const;
  float* intermediate(const Workspace& work, int choice) const;
  uint8_t* down_input(const Workspace& work, int choice) const;

  void quantize_input(const Workspace& work, int row, Path path, uint8_t* local) const;
  std::span<Group> group(const Workspace& work, const RowSet& rows) const;
  int plan_gate_up(std::span<const Group> groups, int threads, Task* tasks) const;
  int plan_down(const RowSet& rows, int threads, Task* tasks) const;
  void run_gate_up(const Workspace& work, Group& group, const Task& task, uint8_t* local) const;
  void run_down(const Workspace& work, std::span<const Group> groups, const Task& task,
                uint8_t* local) const;
  void record_importance(const Workspace& work, std::span<const Group> groups) const;
  void combine(const Workspace& work, const RowSet& rows) const;

  const FeedForward routed_;
  const std::optional<FeedForward> shared_;
  const Options options_;
  const int width_;
  InputFormats input_formats_,
      down_formats_[2];  // the routed experts', and the shared one's
  size_t down_input_bytes_;
  Region<Choice> chosen_, sorted_;
  Region<int> starts_;
  Region<Group> groups_;
  Region<Task> tasks_;
  Region<uint8_t> quantized_[2], down_inputs_, matmul_scratch_;
  Region<float> intermediate_, gate_up_;
  // Of the run in progress.
  const float* x_ = nullptr;
  float* total_ = nullptr;
};

}  // namespace pintpot
