// A copy of the output head at three bits a weight, and the bounds on logits that it gives.
//
// Each column has a random dither, which is added before rounding and taken off afterwards. A
// weight's error is then uniform over one step, and independent of the weight and of the input. So
// the variance of a logit's error is known, and its tails are no heavier than a normal's.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matmul/int8_columns.h"

namespace pintpot::ISA::coarse_head {

// One group of kLanes rows: three planes, then a bfloat16 step for each row. A plane's bytes hold
// a code of each of two words, and in their top two bits a part of word 6 or 7.
constexpr size_t kPlaneBytes = sizeof(Words), kGroupBytes = 3 * kPlaneBytes + 2 * kLanes;
static_assert(kGroupBytes * kCoarseRows / kLanes == coarse_bytes(kCoarseRows, kGroup));
constexpr float kCentre = 3.5f;

struct InputGroup {
  int8::TokenGroup rounded;
  float centre;    // what the dither and kCentre add to a product
  float variance;  // of its error, for a step of 1
};
static_assert(sizeof(InputGroup) == coarse_input_bytes(kGroup));

inline void pack(const float* rows, int columns, const float* dither, uint8_t* out) {
  for (int row = 0; row < kCoarseRows; row += kLanes, rows += kLanes * columns) {
    const Columns from(reinterpret_cast<const uint8_t*>(rows), sizeof(float) * columns);
    for (int at = 0; at < columns; at += kGroup, out += kGroupBytes) {
      std::array<Words, 4> weights[kGroupWords];
      Ints peak = {};
      for (int word = 0; word < kGroupWords; ++word) {
        weights[word] = from.words(sizeof(float) * (at + 4 * word));
        for (Words weight : weights[word]) peak = max(peak, Ints(weight & 0x7fffffff));
      }
      // Rounded up, so that nothing is clipped. A NaN counts as infinite.
      const Floats least = Floats(min(peak, splat<Ints>(0x7f800000))) / kCentre;
      const Words step = (Words(least) + 0xffff) & 0xffff0000;
      const Floats factor = Floats(step) > 1e-30f ? 1 / Floats(step) : 0;
      Words codes[kGroupWords] = {};
      for (int word = 0; word < kGroupWords; ++word) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const Floats level =
              Floats(weights[word][i]) * factor + (kCentre + dither[at + 4 * word + i]);
          codes[word] |= (Words(level + int8::kMagic) & 7) << 8 * i;
        }
      }
      const Words tops[] = {bit_field(codes[6], 0, 2, 6), bit_field(codes[7], 0, 2, 6),
                            bit_field(codes[6], 2, 1, 6) | bit_field(codes[7], 2, 1, 7)};
      UNROLL for (int i = 0; i < 3; ++i) {
        store(out + i * kPlaneBytes, codes[2 * i] | codes[2 * i + 1] << 3 | tops[i]);
      }
      for (int r = 0; r < kLanes; ++r)
        store<uint16_t>(out + 3 * kPlaneBytes + 2 * r, step[r] >> 16);
    }
  }
}

inline void prepare(const float* x, int columns, const float* dither, uint8_t* out) {
  InputGroup* group = reinterpret_cast<InputGroup*>(out);
  for (int at = 0; at < columns; at += kGroup, ++group) {
    int8::round_group(x + at, group->rounded);
    group->centre = kCentre * group->rounded.sum + dot(x + at, dither + at, kGroup);
    group->variance = dot(x + at, x + at, kGroup) / 12;
  }
}

INLINE void unpack(const uint8_t* from, ColumnGroup& group) {
  Words planes[3];
  UNROLL for (int i = 0; i < 3; ++i) {
    planes[i] = load<Words>(from + i * kPlaneBytes);
    group.codes[2 * i] = bit_field(planes[i], 0, 3);
    group.codes[2 * i + 1] = bit_field(planes[i], 3, 3);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    group.codes[6 + i] = bit_field(planes[i], 6, 2) | bit_field(planes[2], 6 + i, 1, 2);
  }
}

// Vectors first, first + step, ... of the copy's rows, each of which starts a stream of its own.
template <int kTokens>
__attribute__((noinline)) void bound_vectors(const CoarseArgs& args, int first, int step, int count,
                                             int first_token) {
  const size_t groups = args.columns / kGroup, stride = step * groups * kGroupBytes;
  const Operand* const operands = args.operands + first_token;
  Floats totals[kStreams][kTokens] = {}, variances[kStreams][kTokens] = {};
  for (size_t g = 0; g < groups; ++g) {
    const uint8_t* from = args.copy + (first * groups + g) * kGroupBytes;
    for (int s = 0; s < count; ++s, from += stride) {
      prefetch_block<kGroupBytes>(from, kStreamAhead);
      ColumnGroup group;
      unpack(from, group);
      const Floats scale = load_bf16(from + 3 * kPlaneBytes);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        const InputGroup* x = static_cast<const InputGroup*>(operands[t].input) + g;
        asm volatile("" : "+r"(x));  // or GCC loads it once for all streams, and spills it
        Ints sums[1][1] = {};
        int8::add_products<0, kGroupWords, int8::Format{kGroup, true, 3}>(&group, {&x->rounded},
                                                                          sums);
        const Floats product =
            fma(as_floats(sums[0][0]), splat<Floats>(x->rounded.scale), splat<Floats>(-x->centre));
        totals[s][t] = fma(product, scale, totals[s][t]);
        variances[s][t] = fma(scale * scale, splat<Floats>(x->variance), variances[s][t]);
      }
    }
  }
  for (int s = 0; s < count; ++s) {
    const int row = (first + s * step) * kLanes;
    for (int t = 0; t < kTokens; ++t) {
      const Floats bounds = totals[s][t] + args.margin * sqrt(variances[s][t]);
      std::memcpy(operands[t].output + row, &bounds,
                  sizeof(float) * min(kLanes, args.end_row - row));
    }
  }
}

inline void bound(const CoarseArgs& args) {
  const int first = args.first_row / kLanes, end = (args.end_row + kLanes - 1) / kLanes;
  const int step = (end - first + kStreams - 1) / kStreams | 1;
  for (int vector = first; vector < min(first + step, end); ++vector) {
    for (int token = 0; token < args.count; token += 4) {
      with_constant<4>(args.count - token, [&]<int kTokens>() {
        bound_vectors<kTokens>(args, vector, step, (end - vector + step - 1) / step, token);
      });
    }
  }
}

}  // namespace pintpot::ISA::coarse_head
