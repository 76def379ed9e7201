// Runs numbered tasks on the calling thread and its workers.
//
// There are no barriers: a job is over when its tasks are, whoever ran them. A worker that the
// system has descheduled holds nothing up unless it is in the middle of a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace pintpot {

// While it lives, this thread treats subnormal floats as zero. Decaying recurrent state makes
// many, and some CPUs are a hundred times slower on them. Every thread must agree, or a result
// would depend on who ran the task.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  uint64_t saved_ = 0;
};

// One wait: spins briefly, then lets any thread that is waiting for this core have it.
class Backoff {
 public:
  // True now and then, when it is worth reading a clock.
  bool pause();

 private:
  uint64_t rounds_ = 0;
};

class ThreadPool {
 public:
  // While it lives the workers stay awake, however long the gaps between jobs.
  class KeepAwake {
   public:
    explicit KeepAwake(ThreadPool& pool);
    KeepAwake(const KeepAwake&) = delete;
    ~KeepAwake() { pool_.keep_awake_ = false; }

   private:
    ThreadPool& pool_;
  };

  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  int threads() const { return int(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, starting them in order.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    dispatch(count, &task, [](const void* closure, int index, int thread) {
      (*static_cast<const Task*>(closure))(index, thread);
    });
  }

  // For light work on each of `count` rows: `few` to a task. One task wakes no worker.
  template <class Task>
  void for_rows(int count, const Task& task, int few = 8) {
    run((count + few - 1) / few, [&](int index, int thread) {
      for (int row = index * few; row < std::min(count, (index + 1) * few); ++row)
        task(row, thread);
    });
  }

 private:
  using Call = void (*)(const void* closure, int index, int thread);

  void dispatch(int count, const void* closure, Call call);
  void wake_sleepers();
  void drain(int thread);
  void work(int thread);
  void stop();

  // Written only between jobs, and read only by a thread that has claimed a task.
  alignas(64) const void* closure_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false, keep_awake_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace pintpot
