// Activations for transposed weights: int8, with a scale for each group of 32.
//
// A trained model has a few very large activations, and their groups cause most of the rounding
// error. So a block of 256 may have a ninth group, which holds what rounding left of its worst one.
#pragma once

#include "kernels/table.h"

namespace pintpot::ISA::int8 {

#ifdef PINTPOT_NARROW_SUMS
constexpr bool kNarrowSums = true;
#else
constexpr bool kNarrowSums = false;
#endif

// An int32 sum that starts from these bits is, as a float, kMagic plus that sum. One FMA then both
// converts and scales it.
constexpr float kMagic = 0x1.8p23f;
constexpr int32_t kMagicBits = 0x4b400000;
// Added to the codes of signed weights, where the dot product takes unsigned ones.
// Of those, only Q6_K's have narrow sums.
constexpr int kBias = kSignedDot ? 0 : kNarrowSums ? 32 : 128;
constexpr int kGroups = kSuperBlock / kGroup;
// A group gets a residual if its squared error is this many times the mean of its row's groups.
constexpr float kOutlierError = 6;

struct alignas(64) TokenGroup {
  int8_t codes[kGroup];
  // kMagicBits, less what kBias adds to the sum. For narrow sums, each half has only the latter, as
  // an int16 for the first two bytes of its words, and one for the last two.
  int32_t start, half_starts[2];
  float scale, unbias;        // unbias = -kMagic * scale, exactly
  float sum, first_half_sum;  // of the rounded values, for weights with offsets
  int32_t refined;            // in a block's first group: the residual's group, or -1
};

struct TokenBlock {
  TokenGroup groups[kGroups], residual;

  int refined() const { return groups[0].refined; }
};
static_assert(sizeof(TokenBlock) == kQuantizedBlockBytes);

INLINE void round_group(const float* x, TokenGroup& out) {
  Ints peaks = {};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    peaks = max(peaks, Ints(abs(load<Floats>(x + i))));
  }
  // A NaN counts as infinite, so that it reaches the results.
  const float step = reduce_max(Floats(min(peaks, splat<Ints>(0x7f800000)))) * (1.f / 127);
  const uint32_t scale_bits = load<uint32_t>(&step) & ~3u;  // room for kMagic's two bits
  const float scale = load<float>(&scale_bits);
  const Bytes codes = round_to_int8(x, scale > 1e-30f ? 1 / scale : 0);
  const I32x8 fours = dot_int8<1>(splat<Bytes>(uint8_t(1)), codes, Bytes{}, codes);
  const I32x8 eights = fours + SHUFFLE(fours, fours, 1, 0, 3, 2, 5, 4, 7, 6);
  const I32x8 halves = eights + SHUFFLE(eights, eights, 2, 3, 0, 1, 6, 7, 4, 5);
  const int first = halves[0], second = halves[4];
  store(out.codes, codes);
  out.start = kMagicBits - kBias * (first + second);
#ifdef PINTPOT_NARROW_SUMS
  Words pairs = Words(-dot_pairs(Words(splat<Bytes>(uint8_t(kBias))), Words(codes)));
  pairs = Words(U16x16(pairs) + U16x16(SHUFFLE(pairs, pairs, 1, 0, 3, 2, 5, 4, 7, 6)));
  pairs = Words(U16x16(pairs) + U16x16(SHUFFLE(pairs, pairs, 2, 3, 0, 1, 6, 7, 4, 5)));
  out.half_starts[0] = pairs[0];
  out.half_starts[1] = pairs[4];
#else
  out.half_starts[0] = kMagicBits - kBias * first;
  out.half_starts[1] = kMagicBits - kBias * second;
#endif
  out.scale = scale;
  out.unbias = -kMagic * scale;
  out.sum = scale * (first + second);
  out.first_half_sum = scale * first;
  out.refined = -1;
}

inline void quantize_row(const float* x, int count, uint8_t* out) {
  TokenBlock* const blocks = reinterpret_cast<TokenBlock*>(out);
  const int groups = count / kGroup;
  float squares = 0;
  for (int g = 0; g < groups; ++g) {
    TokenGroup& group = blocks[g / kGroups].groups[g % kGroups];
    round_group(x + kGroup * g, group);
    squares += group.scale * group.scale;
  }
  const float limit = __builtin_sqrtf(kOutlierError * squares / groups);
  for (int first = 0; first < groups; first += kGroups) {
    TokenBlock& block = blocks[first / kGroups];
    int worst = -1;
    float scale = limit;
    for (int g = 0; g < min(kGroups, groups - first); ++g) {
      if (block.groups[g].scale > scale) scale = block.groups[worst = g].scale;
    }
    if (worst < 0) continue;
    float rest[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      rest[i] = x[kGroup * (first + worst) + i] - scale * block.groups[worst].codes[i];
    }
    round_group(rest, block.residual);
    block.groups[0].refined = worst;
  }
}

}  // namespace pintpot::ISA::int8
