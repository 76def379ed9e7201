// Norms, activations and other passes over one row of floats.
#pragma once

#include "kernels/quants/floats.h"

namespace pintpot::ISA {

// To a relative error of 2e-7, and exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
  x = min(splat<Floats>(127.f), max(splat<Floats>(-127.f), x));
  // Adding 1.5 * 2^23 leaves the nearest integer, here with the exponent's bias, in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const Floats shifted = x + kRound, rest = x - (shifted - kRound);
  // The Taylor series of 2^rest.
  Floats series = splat<Floats>(1.5403530e-4f);
  constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                              2.4022651e-1f, 6.9314718e-1f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, rest, splat<Floats>(term));
  return series * Floats(Words(shifted) << 23);
}

// x * sigmoid(gate)
INLINE Floats gated(Floats x, Floats gate) { return x / (1 + exp2(gate * -1.44269504f)); }

INLINE Floats load_part(const float* from, int count) {
  return read_part<F32>(reinterpret_cast<const uint8_t*>(from), count);
}

// out[i] = f(inputs[i]...)
INLINE void map(float* out, int count, auto f, const auto*... inputs) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) store(out + at, f(load<Floats>(inputs + at)...));
  if (at == count) return;
  const Floats rest = f(load_part(inputs + at, count - at)...);
  std::memcpy(out + at, &rest, (count - at) * sizeof(float));
}

INLINE float dot(const float* a, const float* b, int count) {
  Floats total = {};
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    total = fma(load<Floats>(a + at), load<Floats>(b + at), total);
  }
  if (at < count) total = fma(load_part(a + at, count - at), load_part(b + at, count - at), total);
  return sum(total);
}

INLINE float largest_of(const float* x, int count) {
  Floats largest = {};
  for (int i = 0; i < count; i += kLanes) largest = max(largest, abs(load<Floats>(x + i)));
  return reduce_max(largest);
}

INLINE float inverse_of(float scale) { return __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0; }

inline void rms_norm(const float* x, const float* weight, float epsilon, int count, float* out) {
  const float factor = 1 / __builtin_sqrtf(dot(x, x, count) / count + epsilon);
  map(out, count, [=](Floats v, Floats w) { return v * factor * w; }, x, weight);
}

inline void scale_and_gate(const float* x, float factor, const float* gate, int count, float* out) {
  if (!gate) return map(out, count, [=](Floats v) { return v * factor; }, x);
  map(out, count, [=](Floats v, Floats g) { return gated(v * factor, g); }, x, gate);
}

inline void l2_norm(float* x, int count, float length, float epsilon) {
  scale_and_gate(x, length / __builtin_sqrtf(dot(x, x, count) + epsilon), nullptr, count, x);
}

// In each min and max the limit comes first, which lets a NaN through.
inline void glu(const Glu& unit, const float* gate, const float* up, float factor, int count,
                float* out) {
  const Floats limit = splat<Floats>(unit.limit);
  auto each = [=](Floats g, Floats u) {
    g = min(limit, g);
    u = (max(-limit, min(limit, u)) + unit.offset) * factor;
    return gated(g * u, g * (unit.slope + unit.cubic * g * g));
  };
  map(out, count, each, gate, up);
}

inline void soft_cap(float* x, float cap, int count) {
  auto each = [=](Floats v) {
    const Floats capped = gated(splat<Floats>(2 * cap), v * (2 / cap)) - cap;
    return v == -__builtin_inff() ? v : capped;
  };
  map(x, count, each, x);
}

inline void multiply(const float* a, const float* b, int count, float* out) {
  map(out, count, [](Floats x, Floats y) { return x * y; }, a, b);
}

inline void axpy(float* total, const float* x, float factor, int count) {
  map(total, count, [=](Floats t, Floats v) { return fma(v, splat<Floats>(factor), t); }, total, x);
}

}  // namespace pintpot::ISA
