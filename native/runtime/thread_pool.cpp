#include "runtime/thread_pool.h"

#include <chrono>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace pintpot {
namespace {

// Long enough to bridge the gaps inside a step, short enough that an idle engine uses no CPU.
constexpr auto kSpinTime = std::chrono::microseconds(500);

}  // namespace

bool Backoff::pause() {
  if (++rounds_ > 1000) {
    std::this_thread::yield();
  } else {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return rounds_ % 64 == 0;
}

#if defined(__x86_64__)
FlushSubnormals::FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
FlushSubnormals::~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
FlushSubnormals::FlushSubnormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
}
FlushSubnormals::~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FlushSubnormals::FlushSubnormals() = default;
FlushSubnormals::~FlushSubnormals() = default;
#endif

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* closure, Call call) {
  if (count <= 0) return;
  closure_ = closure;
  call_ = call;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  wake_sleepers();
  drain(0);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.pause();
}

void ThreadPool::wake_sleepers() {
  if (sleepers_ == 0) return;
  // Taking the lock means that a worker has either not looked yet, or is truly asleep.
  std::lock_guard lock(mutex_);
  wake_.notify_all();
}

ThreadPool::KeepAwake::KeepAwake(ThreadPool& pool) : pool_(pool) {
  pool.keep_awake_ = true;
  pool.wake_sleepers();
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++finished) {
    call_(closure_, count_ - left, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  FlushSubnormals flush;
  auto wanted = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    drain(thread);
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (Backoff backoff; !wanted();) {
      if (!backoff.pause() || keep_awake_ || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return wanted() || keep_awake_; });
      --sleepers_;
      break;
    }
  }
}

}  // namespace pintpot
