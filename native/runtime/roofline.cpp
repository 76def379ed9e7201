#include "runtime/roofline.h"

#include <chrono>
#include <cstring>

#include "runtime/arena.h"
#include "runtime/thread_pool.h"

namespace pintpot {

double read_bandwidth(const Kernels& kernels, int threads, size_t bytes, int rounds) {
  constexpr size_t kPiece = 2 << 20;
  const int pieces = int(bytes / kPiece);
  const Arena arena(bytes);
  ThreadPool pool(threads);
  // Unwritten memory would all be one page of zeros, in the cache.
  pool.run(pieces, [&](int i, int) { std::memset(arena.data() + i * kPiece, i | 1, kPiece); });

  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(pieces, [&](int i, int) { kernels.stream_read(arena.data() + i * kPiece, kPiece); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, pieces * kPiece / taken.count());
  }
  return best;
}

double multiply_rate(const Kernels& kernels, int threads, int rounds) {
  ThreadPool pool(threads);
  const int tasks = 64 * threads;
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    std::vector<double> products(tasks);
    const auto start = std::chrono::steady_clock::now();
    pool.run(tasks, [&](int i, int) { products[i] = kernels.peak_fma(100'000); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, tasks * products[0] / taken.count());
  }
  return best;
}

}  // namespace pintpot
