// Reading a mapped file past its present end, or on a disk that has gone, raises SIGBUS. In a
// guarded mapping it gives zeros instead, and sets a flag: the caller discards what it computed.
#include <atomic>
#include <mutex>

#include "python/arrays.h"

#ifndef _WIN32  // where a mapped file cannot be cut short
#include <signal.h>
#include <sys/mman.h>
#endif

namespace pintpot {
namespace {

struct Guard {
  std::atomic<uintptr_t> begin;
  std::atomic<size_t> bytes;  // 0 if it is free
  std::atomic<bool> failed;
};

constexpr int kGuards = 4096;
Guard guards[kGuards];

#ifndef _WIN32
struct sigaction earlier;

void on_bus_error(int, siginfo_t* info, void*) {
  for (Guard& guard : guards) {
    const size_t bytes = guard.bytes;
    if (uintptr_t(info->si_addr) - guard.begin >= bytes) continue;
    guard.failed = true;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    void* begin = reinterpret_cast<void*>(guard.begin.load());
    if (mmap(begin, bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  }
  sigaction(SIGBUS, &earlier, nullptr);
  raise(SIGBUS);
}

void install() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &earlier);
}
#else
void install() {}
#endif

Guard& guard_at(int number) {
  require(number >= 0 && number < kGuards, "no such guard");
  return guards[number];
}

}  // namespace

void bind_bus_errors(nb::module_& module) {
  module.def("guard_mapping", [](uintptr_t begin, size_t bytes) {
    static std::once_flag once;
    std::call_once(once, install);
    int number = 0;
    while (guard_at(number).bytes) number++;
    guards[number].failed = false;
    guards[number].begin = begin;
    guards[number].bytes = bytes;
    return number;
  });
  module.def("guard_failed", [](int number) { return guard_at(number).failed.load(); });
  module.def("drop_guard", [](int number) { guard_at(number).bytes = 0; });
}

}  // namespace pintpot
