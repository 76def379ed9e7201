// Holds something that owns threads. A forked child has none of those threads and would wait for
// them for ever, so it leaves the object alone.
#pragma once

#include <unistd.h>

#include <memory>

namespace pintpot {

struct DeleteUnlessForked {
  decltype(getpid()) owner = getpid();

  void operator()(auto* object) const {
    if (getpid() == owner) delete object;
  }
};

template <class T>
using ForkSafePtr = std::unique_ptr<T, DeleteUnlessForked>;

}  // namespace pintpot
