#pragma once

#include <stdexcept>

namespace pintpot {

// Python sees a ValueError. Never call this inside a parallel task.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

constexpr int divide_up(int count, int by) { return (count + by - 1) / by; }

}  // namespace pintpot
