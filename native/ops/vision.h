// The vision encoder's operations, each run as it is called. They take milliseconds or more, so
// there is nothing to gain from recording them. The threads sleep between images.
#pragma once

#include <span>

#include "kernels/vision/table.h"
#include "ops/weight.h"
#include "runtime/fork_safe.h"

namespace pintpot {

// Every call checks its sizes. Matrices are row-major, and an output may not overlap an input.
class VisionProgram {
 public:
  using In = std::span<const float>;
  using Out = std::span<float>;

  // `max_columns` is the most columns of any matrix.
  VisionProgram(const Kernels& kernels, int max_patches, int heads, int head_size, int max_columns,
                int threads);

  size_t scratch_bytes() const { return shared_bytes_ + threads_ * local_bytes_; }
  void start();

  void layer_norm(In x, In weight, In bias, float epsilon, Out out);
  // out = activation(weight x + bias), or with `add`, out += weight x + bias
  void linear(In x, const Weight& weight, In bias, Activation activation, bool add, Out out);
  void attention(In qkv, In cos_sin, Out out);

 private:
  struct Running {
    Arena arena;
    ThreadPool pool;

    Running(size_t bytes, int threads) : arena(bytes), pool(threads) {}
  };

  ThreadPool& pool();
  uint8_t* shared() const { return running_->arena.data(); }
  uint8_t* local(int thread) const { return shared() + shared_bytes_ + thread * local_bytes_; }
  size_t head_bytes(int patches) const;
  int rows_in(size_t values, size_t width) const;

  const Kernels& kernels_;
  const VisionKernels& vision_;
  int max_patches_, heads_, head_size_, max_columns_, threads_;
  size_t shared_bytes_, local_bytes_;
  ForkSafePtr<Running> running_;
};

}  // namespace pintpot
