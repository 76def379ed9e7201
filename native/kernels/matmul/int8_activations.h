// The short path's activations: int8, 256 at a time.
//
// Two groups of 32 are woven together (see `weave`), so that each lane of a dot product over the
// two vectors sums eight products from one run of one group. Those eight share a scale. It keeps
// the sum of two neighbours within 128, so that AVX2 can multiply them by unsigned weights of all
// eight bits without saturating. Against one scale for 32, that errs as much on normal values, a
// third less on heavy-tailed ones, and a third more on uniform ones.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

struct alignas(64) Chunk {
  int8_t woven[kChunk];
  float scales[kChunk / 8];  // one for each lane
  // Of the rounded values, by 32 and by 16, to meet either run of the weights' offsets.
  float sums[kChunk / 32], half_sums[kChunk / 16];
};
static_assert(sizeof(Chunk) == kChunkBytes);

// One group's codes. Its four scales go to every other place from `scales`.
INLINE Bytes round_group(const float* x, float* scales) {
  using Quad = float __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  auto size = [](Quad v) { return Quad(Bits(v) & 0x7fffffff); };
  auto neighbours = [](Quad v) { return Quad{v[1], v[0], v[3], v[2]}; };
  auto need = [&](Quad v) { return max(size(v), size(v + neighbours(v))); };
  float scaled[kGroup];
  UNROLL for (int lane = 0; lane < 4; ++lane) {
    const int at = lane / 2 * 16 + lane % 2 * 4;
    const Quad first = load<Quad>(x + at), second = load<Quad>(x + at + 8);
    Quad most = max(need(first), need(second));
    most = max(most, neighbours(most));
    const float scale = scales[2 * lane] = max(most[0], most[2]) * (1.f / 127);
    const float factor = scale > 1e-30f ? 1 / scale : 0;
    store(scaled + at, first * factor);
    store(scaled + at + 8, second * factor);
  }
  return round_to_bytes(scaled, 1);
}

// A last, partial chunk stands for the row's last 256 columns, with zeros for those already
// covered.
inline void quantize_to_bytes(const float* x, int count, uint8_t* out) {
  for (Chunk* chunk = reinterpret_cast<Chunk*>(out); count > 0; count -= kChunk, ++chunk) {
    float padded[kChunk];
    if (count < kChunk) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded + kChunk - count, x, count * sizeof(float));
      x = padded;
    }
    for (int g = 0; g < kChunk / kGroup; g += 2, x += 2 * kGroup) {
      float* scales = chunk->scales + 4 * g;
      const Bytes even = round_group(x, scales), odd = round_group(x + kGroup, scales + 1);
      const Bytes first = weave(even, odd, false), second = weave(even, odd, true);
      store(chunk->woven + kGroup * g, first);
      store(chunk->woven + kGroup * (g + 1), second);
      const Bytes ones = splat<Bytes>(uint8_t(1));
      const F32x8 sums = to_floats(dot_bytes<1>(ones, first, ones, second)) * load<F32x8>(scales);
      UNROLL for (int i = 0; i < 2; ++i) {
        const float low = sums[i] + sums[2 + i], high = sums[4 + i] + sums[6 + i];
        chunk->half_sums[2 * (g + i)] = low;
        chunk->half_sums[2 * (g + i) + 1] = high;
        chunk->sums[g + i] = low + high;
      }
    }
  }
}

}  // namespace pintpot::ISA
