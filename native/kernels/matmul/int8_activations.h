// The matvec's activations: int8, in blocks of 256.
//
// Groups of 32 are interleaved in pairs, so that each lane of a dot product over the two vectors
// sums eight products from one sub-block of one group. Those eight share a scale. It keeps the sum
// of two neighbours within 128, so that AVX2 can multiply them by unsigned weights of all eight
// bits without saturating. Against one scale for 32, that errs as much on normal values, a third
// less on heavy-tailed ones, and a third more on uniform ones.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA {

struct alignas(64) Int8Block {
  int8_t codes[kSuperBlock];
  float scales[kSuperBlock / 8];  // one for each lane
  // Sums of the quantised values, for the offsets of weights with sub-blocks of 32 and of 16.
  float sums[kSuperBlock / 32], half_sums[kSuperBlock / 16];
};
static_assert(sizeof(Int8Block) <= kQuantizedBlockBytes);

using Quad = float __attribute__((vector_size(16)));

// Of values that are not negative. Unlike `max`, it keeps a NaN, which must reach the results.
INLINE Quad larger(Quad a, Quad b) { return Quad(max(U32x4(a), U32x4(b))); }
INLINE Quad abs4(Quad v) { return Quad(U32x4(v) & 0x7fffffff); }
INLINE Quad neighbours(Quad v) { return Quad{v[1], v[0], v[3], v[2]}; }

INLINE float largest(Quad v) {
  v = larger(v, neighbours(v));
  return larger(v, Quad{v[2], v[3], v[0], v[1]})[0];
}

// One group's codes. Its four scales go to every other place from `scales`.
INLINE Bytes round_group(const float* x, float* scales) {
  auto need = [&](Quad v) { return larger(abs4(v), abs4(v + neighbours(v))); };
  float scaled[kGroup];
  UNROLL for (int lane = 0; lane < 4; ++lane) {
    const int at = lane / 2 * 16 + lane % 2 * 4;
    const Quad first = load<Quad>(x + at), second = load<Quad>(x + at + 8);
    const float scale = scales[2 * lane] = largest(larger(need(first), need(second))) * (1.f / 127);
    const float factor = scale > 1e-30f ? 1 / scale : 0;
    store(scaled + at, first * factor);
    store(scaled + at + 8, second * factor);
  }
  return round_to_int8(scaled, 1);
}

// A last, partial block covers the row's last 256 columns, with zeros for those already covered.
inline void quantize_row_int8(const float* x, int count, uint8_t* out) {
  for (Int8Block* block = reinterpret_cast<Int8Block*>(out); count > 0;
       count -= kSuperBlock, ++block) {
    float padded[kSuperBlock];
    if (count < kSuperBlock) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded + kSuperBlock - count, x, count * sizeof(float));
      x = padded;
    }
    for (int g = 0; g < kSuperBlock / kGroup; g += 2, x += 2 * kGroup) {
      float* scales = block->scales + 4 * g;
      const Bytes even = round_group(x, scales), odd = round_group(x + kGroup, scales + 1);
      const Bytes first = interleave(even, odd, false), second = interleave(even, odd, true);
      store(block->codes + kGroup * g, first);
      store(block->codes + kGroup * (g + 1), second);
      const Bytes ones = splat<Bytes>(uint8_t(1));
      const F32x8 sums = to_floats(dot_int8<1>(ones, first, ones, second)) * load<F32x8>(scales);
      UNROLL for (int i = 0; i < 2; ++i) {
        const float low = sums[i] + sums[2 + i], high = sums[4 + i] + sums[6 + i];
        block->half_sums[2 * (g + i)] = low;
        block->half_sums[2 * (g + i) + 1] = high;
        block->sums[g + i] = low + high;
      }
    }
  }
}

}  // namespace pintpot::ISA
