// Choosing scales, so that x ~ scale * level + offset with the least weighted squared error.
//
// A group tries several grids, and refits each by least squares to the levels that it gave. Where
// the scales are themselves small integers, their neighbours are then tried with fresh levels,
// because the nearest integer is often not the best.
#pragma once

#include <initializer_list>

#include "kernels/quantize/rows.h"

namespace pintpot::ISA::quantization {

// The levels low, low + 1, ..., high. Codes count from the lowest.
template <int low, int high>
struct Uniform {
  static INLINE Floats nearest(Floats t) { return rounded(clamp(t, low, high)); }
  static INLINE Ints code(Floats t) { return to_ints(nearest(t)) - low; }
};

// Sixteen ascending levels. A tie goes to the higher.
template <const float (&levels)[16]>
struct NonUniform {
  static INLINE Floats nearest(Floats t) {
    Floats level = broadcast(levels[0]);
    UNROLL for (int i = 1; i < 16; ++i) level = reaches(t, i) ? broadcast(levels[i]) : level;
    return level;
  }

  static INLINE Ints code(Floats t) {
    Ints index{};
    UNROLL for (int i = 1; i < 16; ++i) index -= reaches(t, i);
    return index;
  }

  static INLINE Ints reaches(Floats t, int i) { return t >= (levels[i - 1] + levels[i]) / 2; }
};

// What an error in each weight costs: its column's importance, and more for larger weights, which
// clipping would otherwise always shrink.
template <int count>
INLINE void error_weights(const Floats* x, const float* importance, Floats* cost) {
  Floats squares{};
  for (int i = 0; i < count; ++i) squares += x[i] * x[i];
  const Floats typical = sqrt_lanes(squares / float(count));
  for (int i = 0; i < count; ++i) cost[i] = (typical + abs(x[i])) * importance[i];
}

struct Affine {
  Floats scale, offset;
};

// The scale and offset with the least error of those offered.
struct Best {
  Affine fit{};
  Floats error = broadcast(__builtin_inff());

  INLINE void offer(Affine other, Floats its_error) {
    const Ints better = its_error < error;
    fit = {better ? other.scale : fit.scale, better ? other.offset : fit.offset};
    error = better ? its_error : error;
  }
};

// `count` weights that share a scale and an offset. Without `has_offset`, the offset is 0.
template <class Levels, int count, bool has_offset>
class Group {
 public:
  // Weighted sums of the levels q that a fit picks. Any fit's error on those levels follows.
  struct Sums {
    Floats q, qq, qx;
  };

  Group(const Floats* x, const Floats* cost) : x_(x), cost_(cost) {
    for (int i = 0; has_offset && i < count; ++i) total_ += cost[i], total_x_ += cost[i] * x[i];
  }

  __attribute__((noinline)) Sums sums(Affine fit) const {
    const Floats inverse = safe_divide(broadcast(1), fit.scale);
    Floats sum_q{}, sum_qq{}, sum_qx{};
    _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i) {
      const Floats q = Levels::nearest((has_offset ? x_[i] - fit.offset : x_[i]) * inverse);
      const Floats weighted = cost_[i] * q;
      if constexpr (has_offset) sum_q += weighted;
      sum_qq += weighted * q, sum_qx += weighted * x_[i];
    }
    return {sum_q, sum_qq, sum_qx};
  }

  // Less the weighted sum of x^2, which no choice changes.
  INLINE Floats error(Affine fit, const Sums& sum) const {
    const auto [s, o] = fit;
    const Floats scaled = s * (s * sum.qq - 2 * sum.qx);
    return has_offset ? scaled + o * (2 * (s * sum.q - total_x_) + o * total_) : scaled;
  }

  // Offers the least-squares fit for the levels that `start` picks. Offsets are never positive.
  __attribute__((noinline)) void refit(Affine start, Best& best) const {
    const Sums sum = sums(start);
    Affine fit{safe_divide(sum.qx, sum.qq), Floats{}};
    if constexpr (has_offset) {
      const Floats mean_q = safe_divide(sum.q, total_), spread = sum.qq - mean_q * sum.q;
      const Floats scale =
          spread > 1e-5f * sum.qq ? (sum.qx - mean_q * total_x_) / spread : Floats{};
      const Floats offset = safe_divide(total_x_ - scale * sum.q, total_);
      fit = {offset < 0 ? scale : fit.scale, min(offset, Floats{})};
    }
    best.offer(fit, error(fit, sum));
  }

  INLINE Floats error(Affine fit) const { return error(fit, sums(fit)); }

  INLINE void put_codes(Affine fit, Ints* codes) const {
    const Floats inverse = safe_divide(broadcast(1), fit.scale);
    for (int i = 0; i < count; ++i) codes[i] = Levels::code((x_[i] - fit.offset) * inverse);
  }

 private:
  const Floats *x_, *cost_;
  Floats total_{}, total_x_{};
};

// Signed levels. Each of `Type::kPeaks` is a place on their axis to try the largest weight at.
template <class Type>
Floats fit_scale(const Floats* x, const Floats* cost) {
  const Group<typename Type::Levels, Type::kGroup, false> group(x, cost);
  Floats peak{};
  for (int i = 0; i < Type::kGroup; ++i) peak = larger_magnitude(peak, x[i]);
  Best best;
  for (const float place : Type::kPeaks) group.refit({peak * (1 / place), Floats{}}, best);
  group.refit(best.fit, best);
  return best.fit.scale;
}

// Levels from 0 to `top`, for 32 weights. The ends of their range are tried at these distances
// beyond the first and the last level.
template <int top>
Affine fit_affine(const Floats* x, const Floats* cost) {
  static constexpr float kBeyond[] = {-0.6f, -0.3f, 0.f, 0.25f, 0.5f, 0.9f};
  const Group<Uniform<0, top>, 32, true> group(x, cost);
  Floats low{}, high = x[0];
  for (int i = 0; i < 32; ++i) low = min(low, x[i]), high = max(high, x[i]);
  Best best;
  for (const float below : kBeyond) {
    for (const float above : kBeyond) {
      const Floats scale = (high - low) * (1 / (top + below + above));
      group.refit({scale, low + below * scale}, best);
    }
  }
  group.refit(best.fit, best);
  return best.fit;
}

// 256 weights, as a float16 at `half` times a signed integer for each group times a level.
template <class Type>
void fit_scaled_block(const Floats* x, const float* importance, Ints* half, Ints* scales,
                      Ints* codes) {
  constexpr int size = Type::kGroup, groups = 256 / size, limit = Type::kScaleLimit;
  Floats cost[256], ideal[groups], largest{};
  for (int g = 0; g < groups; ++g) {
    error_weights<size>(x + g * size, importance + g * size, cost + g * size);
    ideal[g] = fit_scale<Type>(x + g * size, cost + g * size);
    largest = larger_magnitude(largest, ideal[g]);
  }
  const Floats super = put_half(half, largest / float(-limit));
  for (int g = 0; g < groups; ++g) {
    const Group<typename Type::Levels, size, false> group(x + g * size, cost + g * size);
    Best best;
    for (const float nudge : {-0.5f, 0.5f}) {
      const Floats steps =
          Uniform<-limit, limit - 1>::nearest(safe_divide(ideal[g], super) + nudge);
      best.offer({steps, Floats{}}, group.error({steps * super, Floats{}}));
    }
    scales[g] = to_ints(best.fit.scale);
    group.put_codes({best.fit.scale * super, Floats{}}, codes + g * size);
  }
}

// 256 weights, with two float16 at `halves`, and a six-bit scale and minimum for each 32.
template <int top>
void fit_offset_block(const Floats* x, const float* importance, Ints* halves, Ints* scales,
                      Ints* minimums, Ints* codes) {
  using SixBits = Uniform<0, 63>;
  Floats cost[256];
  Affine ideal[8], largest{};
  for (int g = 0; g < 8; ++g) {
    error_weights<32>(x + 32 * g, importance + 32 * g, cost + 32 * g);
    ideal[g] = fit_affine<top>(x + 32 * g, cost + 32 * g);
    largest = {max(largest.scale, ideal[g].scale), min(largest.offset, ideal[g].offset)};
  }
  const Affine super{put_half(halves, largest.scale / 63),
                     -put_half(halves + 2, largest.offset / -63)};
  for (int g = 0; g < 8; ++g) {
    const Group<Uniform<0, top>, 32, true> group(x + 32 * g, cost + 32 * g);
    Best best;
    for (const float nudge : {-1.f, 0.f, 1.f}) {
      const Floats steps = SixBits::nearest(safe_divide(ideal[g].scale, super.scale) + nudge);
      // The grid turns about its middle, where most of the weights are.
      const Floats offset = ideal[g].offset + (ideal[g].scale - steps * super.scale) * (top / 2.f);
      for (const float shift : {-0.5f, 0.5f}) {
        const Floats depth = SixBits::nearest(safe_divide(offset, super.offset) + shift);
        best.offer({steps, depth}, group.error({steps * super.scale, depth * super.offset}));
      }
    }
    const auto [steps, depth] = best.fit;
    scales[g] = to_ints(steps), minimums[g] = to_ints(depth);
    group.put_codes({steps * super.scale, depth * super.offset}, codes + 32 * g);
  }
}

}  // namespace pintpot::ISA::quantization
