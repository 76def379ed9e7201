// Loops that measure the machine's memory bandwidth and peak FMA rate.
#pragma once

#include "kernels/common.h"

namespace pintpot::ISA {

inline uint32_t stream_read(const uint8_t* data, size_t bytes) {
  Words total = {};
  const size_t part = bytes / kStreams;
  for (size_t at = 0; at + 64 <= part; at += 64) {
    for (const uint8_t* line = data + at; line < data + kStreams * part; line += part) {
      prefetch(line, kStreamAhead);
      UNROLL for (size_t i = 0; i < 64; i += sizeof total) total ^= load<Words>(line + i);
    }
  }
  uint32_t result = 0;
  for (int i = 0; i < kLanes; ++i) result ^= total[i];
  return result;
}

inline double peak_fma(int rounds) {
  constexpr int kSums = 12;
  Floats sums[kSums], factor = splat<Floats>(0.5f);
  for (int i = 0; i < kSums; ++i) sums[i] = splat<Floats>(float(i));
  keep_in_memory(factor);
  for (int round = 0; round < rounds; ++round) {
    UNROLL for (Floats& sum : sums) sum = fma(sum, factor, factor);
  }
  UNROLL for (Floats sum : sums) asm volatile("" : : "m"(sum));
  return double(rounds) * kSums * kLanes;
}

}  // namespace pintpot::ISA
