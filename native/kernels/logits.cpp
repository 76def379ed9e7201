// One instruction set's passes over logits.
#include PINTPOT_SIMD_HEADER

#include "kernels/logits.h"

#include "kernels/elementwise.h"

namespace pintpot::ISA {
namespace {

constexpr float kBanned = -__builtin_inff();

// Calls f on every vector of the row. The last is filled up with banned logits.
INLINE void scan(const float* logits, int count, auto f) {
  int at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    prefetch(reinterpret_cast<const uint8_t*>(logits + at), kPrefetchAhead);
    f(load<Floats>(logits + at), 0);
    f(load<Floats>(logits + at + kLanes), 1);
  }
  for (; at < count; at += kLanes) {
    Floats rest = splat<Floats>(kBanned);
    std::memcpy(&rest, logits + at, min(count - at, kLanes) * sizeof(float));
    f(rest, 0);
  }
}

INLINE bool any(Words mask) { return sum(Floats(mask & Words(splat<Floats>(1.f)))) != 0; }

float max_logit(const float* logits, int count) {
  Floats best[2] = {splat<Floats>(kBanned), splat<Floats>(kBanned)};
  Words broken = {};
  scan(logits, count, [&](Floats x, int chain) INLINED {
    best[chain] = max(best[chain], x);
    broken |= Words(x != x);
  });
  return any(broken) ? __builtin_nanf("") : reduce_max(max(best[0], best[1]));
}

// 2^x to a relative error of 4e-6, for x up to 0. It stops at 2^-100, short of subnormals.
INLINE Floats fast_exp2(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;
  x = max(x, splat<Floats>(-100.f));
  const Floats shifted = x + kRound, rest = x - (shifted - kRound);
  Floats series = splat<Floats>(1.3333558e-3f);
  constexpr float kTerms[] = {9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, rest, splat<Floats>(term));
  return series * Floats(Words(shifted) << 23);
}

ExpSums sum_exp(const float* logits, int count, float peak, float floor) {
  Floats all = {}, above_floor = {};
  scan(logits, count, [&](Floats x, int) INLINED {
    const Floats weight = fast_exp2((x - peak) * 1.44269504f);
    all += weight;
    above_floor += Floats(Words(weight) & Words(x >= floor));
  });
  return {sum(all), sum(above_floor)};
}

void penalize(float* logits, const float* seen, int count, Penalties by) {
  const float inverse = 1 / by.repeat;
  auto lower = [=](Floats x, Floats times) INLINED {
    const Floats scaled = x > 0 ? x * inverse : x * by.repeat;
    return times > 0 ? scaled - times * by.frequency - by.presence : x;
  };
  map(logits, count, lower, logits, seen);
}

int last_pair(const int32_t* tokens, int end, int32_t first, int32_t second) {
  constexpr int kStride = 64;
  while (end > 1) {
    const int start = max(end - kStride, 1);
    bool found = true;
    if (end - start == kStride) {
      Words hits = {};
      UNROLL for (int i = 0; i < kStride; i += kLanes) {
        hits |= Words(load<Words>(tokens + start + i) == uint32_t(second)) &
                Words(load<Words>(tokens + start + i - 1) == uint32_t(first));
      }
      found = any(hits);
    }
    for (int i = end - 1; found && i >= start; --i) {
      if (tokens[i] == second && tokens[i - 1] == first) return i;
    }
    end = start;
  }
  return 0;
}

}  // namespace

extern constinit const LogitKernels kLogits = {max_logit, sum_exp, penalize, last_pair};

}  // namespace pintpot::ISA
