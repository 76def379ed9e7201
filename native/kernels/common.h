// Helpers that all kernels share: tile sizes as constants, results, and prefetching.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

// Calls run.operator()<count>(), for a count from 1 to kMax that is known only at run time.
template <int kMax>
INLINE void with_constant(int count, auto run) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, run);
  }
  run.template operator()<kMax>();
}

INLINE void store_result(const MatmulArgs& args, int token, int row, float value) {
  float& out = args.operands[token].output[row];
  out = args.accumulate ? out + value : value;
}

// Mapped weights lie in small pages, and the hardware's own prefetch stops at the end of each.
constexpr size_t kPrefetchAhead = 2048;
// That prefetch follows each page separately, so a Xeon's core reads a third faster from eight or
// more places in turn than from one.
constexpr int kStreams = 8;
constexpr size_t kStreamAhead = 512;

// A hint: it cannot fault, so it may point past the end of a tensor.
INLINE void prefetch(const void* base, size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead));
}

// The same, into L2.
INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <int kBytes>
INLINE void prefetch_block(const void* block, size_t ahead) {
  UNROLL for (int line = 0; line < kBytes; line += 64) prefetch(block, ahead + line);
}

}  // namespace pintpot::ISA
