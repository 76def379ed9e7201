// Small things that the matrix kernels share.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

// Calls run.operator()<count>(), for a count from 1 to kMost that is known only at run time.
template <int kMost>
INLINE void with_constant(int count, auto run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, run);
  }
  run.template operator()<kMost>();
}

INLINE void deliver(const Product& product, int token, int row, float value) {
  float& out = product.operands[token].output[row];
  out = product.accumulate ? out + value : value;
}

// Mapped weights lie in small pages, and the hardware's own prefetch stops at the end of each.
constexpr size_t kPrefetchAhead = 2048;

// A hint: it cannot fault, so it may point past the end of a tensor.
INLINE void prefetch(const void* base, size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead));
}

template <int kBytes>
INLINE void prefetch_block(const void* block, size_t ahead) {
  UNROLL for (int line = 0; line < kBytes; line += 64) prefetch(block, ahead + line);
}

}  // namespace pintpot::ISA
