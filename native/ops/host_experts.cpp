#include "ops/host_experts.h"

#include <chrono>

namespace pintpot {
namespace {

// One tile of the matvec, which reads the expert once and unpacks nothing.
constexpr int kFewTokens = 4;

bool await(const uint32_t* flag, double timeout) {
  const auto began = std::chrono::steady_clock::now();
  for (Backoff backoff; !__atomic_load_n(flag, __ATOMIC_ACQUIRE);) {
    if (!backoff.pause()) continue;
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    // This thread may have been descheduled since it last looked.
    if (waited.count() >= timeout) return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
  }
  return true;
}

}  // namespace

HostExperts::HostExperts(const Kernels& kernels, int max_rows, int used, int threads)
    : kernels_(kernels), max_rows_(max_rows), used_(used), threads_(threads) {
  for (int size : {max_rows, used, threads}) {
    require(size > 0 && size <= kMaxWidth, "a capacity is out of range");
  }
}

void HostExperts::add_layer(const FeedForward& routed) {
  require(!arena_, "the experts have started");
  ArenaLayout shared, local;
  const FusedMoe layer(shared, local, routed, std::nullopt, {max_rows_, used_, false, kFewTokens});
  const FusedMoe& first = layers_.empty() ? layer : layers_.front();
  require(layer.hidden() == first.hidden() && layer.experts() == first.experts(),
          "its layers differ in their hidden size or their number of experts");
  layers_.push_back(layer);
  shared_bytes_ = std::max(shared_bytes_, shared.bytes());
  local_bytes_ = std::max(local_bytes_, local.bytes());
}

size_t HostExperts::scratch_bytes() const {
  ArenaLayout whole;
  whole.take<uint8_t>(shared_bytes_);
  whole.take<uint8_t>(threads_, local_bytes_);
  return whole.bytes();
}

void HostExperts::start(const StagingBuffers& staging) {
  require(!arena_ && !layers_.empty(), "the experts start once, with at least one layer");
  const size_t layers = layers_.size(), rows = max_rows_;
  require(staging.flags.size() == layers * 2 * StagingBuffers::kFlagWords &&
              staging.inputs.size() == rows * layers_[0].hidden() &&
              staging.results.size() == staging.inputs.size() &&
              staging.shares.size() == rows * used_ &&
              staging.choices.size() == layers * staging.shares.size() &&
              staging.places.size() == layers * layers_[0].experts(),
          "the staging buffers do not match the experts");
  staging_ = staging;
  arena_.emplace(scratch_bytes());
  pool_.reset(new ThreadPool(threads_));
}

void HostExperts::compute(const Workspace& work, size_t layer, int rows) {
  FusedMoe& moe = layers_[layer];
  const int32_t* ids = &staging_.choices[layer * max_rows_ * used_];
  const int32_t* places = &staging_.places[layer * moe.experts()];
  auto route = [&](int row, Choice* choices) {
    for (int i = 0, at = row * used_; i < used_; ++i, ++at) {
      // Read once, so that the id that is checked is the one that is used.
      const int32_t id = __atomic_load_n(ids + at, __ATOMIC_RELAXED);
      const bool ours = id >= 0 && id < moe.experts() && places[id] < 0;
      choices[i] = {ours ? id : Choice::kSkipped, row, staging_.shares[at]};
    }
  };
  moe.run(work, {rows, rows <= kShortSpan ? rows : 0}, staging_.inputs.data(),
          staging_.results.data(), route);
}

int HostExperts::serve(int first, std::span<const int> rows, double timeout) {
  require(pool_ != nullptr, "the experts have not started");
  require(first >= 0 && first + rows.size() <= layers_.size(), "no such layer");
  for (int count : rows) require(count >= 0 && count <= max_rows_, "too many rows, or below 0");
  require(timeout >= 0, "the timeout is not 0 or more");
  const Workspace work{
      kernels_, *pool_, {arena_->data() + shared_bytes_, local_bytes_}, arena_->data()};

  FlushSubnormals flush;
  const ThreadPool::KeepAwake awake(*pool_);
  for (size_t i = 0; i < rows.size(); ++i) {
    uint32_t* request = &staging_.flags[(first + i) * 2 * StagingBuffers::kFlagWords];
    if (!await(request, timeout)) return int(i);
    compute(work, first + i, rows[i]);
    __atomic_store_n(request + StagingBuffers::kFlagWords, 1, __ATOMIC_RELEASE);
  }
  return int(rows.size());
}

}  // namespace pintpot
