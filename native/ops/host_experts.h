// Routed experts that stay in RAM, computed for a GPU that posts its requests in shared memory.
// backends/cpu/host_experts.py has the protocol.
#pragma once

#include "ops/fused_moe.h"
#include "runtime/fork_safe.h"

namespace pintpot {

struct StagingBuffers {
  // For each layer, a request and then an answer, each on cache lines of its own.
  static constexpr int kFlagWords = 32;

  std::span<uint32_t> flags;
  std::span<const float> inputs;
  std::span<const int32_t> choices;
  std::span<const float> shares;
  std::span<const int32_t> places;
  std::span<float> results;
};

class HostExperts {
 public:
  HostExperts(const Kernels& kernels, int max_rows, int used, int threads);

  // These two allocate no scratch space.
  void add_layer(const FeedForward& routed);
  size_t scratch_bytes() const;

  // The staging buffers must outlive this.
  void start(const StagingBuffers& staging);
  // Answers layer `first + i` with `rows[i]` rows. Returns how many layers it answered before a
  // wait of `timeout` seconds. One thread at a time.
  int serve(int first, std::span<const int> rows, double timeout);

 private:
  void compute(const Workspace& work, size_t layer, int rows);

  const Kernels& kernels_;
  const int max_rows_, used_, threads_;
  std::vector<FusedMoe> layers_;
  size_t shared_bytes_ = 0, local_bytes_ = 0;
  StagingBuffers staging_;
  std::optional<Arena> arena_;
  ForkSafePtr<ThreadPool> pool_;
};

}  // namespace pintpot
