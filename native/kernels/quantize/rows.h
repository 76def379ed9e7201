// The quantizer's loop over rows. Each SIMD lane works on another row's block, so the code reads
// like scalar code and never crosses lanes. There is no FMA, so all CPUs agree on the result.
#pragma once

#include "kernels/quantize/table.h"

namespace pintpot::ISA::quantization {

constexpr float kMaxWeight = 16384;

INLINE Floats broadcast(float value) { return splat<Floats>(value); }
INLINE Floats rounded(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Floats larger_magnitude(Floats a, Floats b) { return abs(b) > abs(a) ? b : a; }

// GCC compiles min and max against a constant as a compare and a blend, so hide the constants.
INLINE Floats opaque(float value) {
  Floats lanes = broadcast(value);
#if defined(__x86_64__) && !defined(PINTPOT_EMULATE_AVX512)
  asm("" : "+v"(lanes));
#endif
  return lanes;
}

INLINE Floats clamp(Floats x, float low, float high) {
  return min(max(x, opaque(low)), opaque(high));
}

// a / b, or 0 where b is next to nothing.
INLINE Floats safe_divide(Floats a, Floats b) { return abs(b) > 1e-30f ? a / b : Floats{}; }

inline Floats sqrt_lanes(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Stores x as the two bytes of a float16, and returns what they hold.
inline Floats put_half(Ints* bytes, Floats x) {
  x = clamp(x, -65504, 65504);
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint16_t half = to_half(x[lane]);
    bytes[0][lane] = half & 255, bytes[1][lane] = half >> 8;
    x[lane] = from_half(half);
  }
  return x;
}

// Bits [shift, shift + width) of `count` codes, in planes of `span` bytes: code i goes to byte
// i % span of its plane, in field i / span.
template <int count, int span, int width>
INLINE void put_planes(Ints* bytes, const Ints* codes, int shift = 0) {
  constexpr int fields = 8 / width;
  for (int i = 0; i < count / fields; ++i) {
    const Ints* first = codes + i / span * span * fields + i % span;
    Ints byte{};
    UNROLL for (int f = 0; f < fields; ++f) {
      byte |= (first[f * span] >> shift & ((1 << width) - 1)) << f * width;
    }
    bytes[i] = byte;
  }
}

template <class Type>
bool quantize_rows(const float* weights, size_t rows, size_t columns, const float* importance,
                   uint8_t* out) {
  const size_t blocks = columns / Type::kWeights;
  Floats x[Type::kWeights];
  Ints bytes[Type::kBytes];
  for (size_t top = 0; top < rows; top += kLanes) {
    const int lanes = min<size_t>(kLanes, rows - top);
    for (size_t block = 0; block < blocks; ++block) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* from = weights + (top + lane % lanes) * columns + block * Type::kWeights;
        UNROLL for (int i = 0; i < Type::kWeights; ++i) x[i][lane] = from[i];
      }
      Ints usable = ~Ints{};
      for (const Floats& each : x) usable &= abs(each) <= kMaxWeight;
      for (int lane = 0; lane < lanes; ++lane) {
        if (!usable[lane]) return false;
      }
      Type::quantize(x, importance + block * Type::kWeights, bytes);
      for (int lane = 0; lane < lanes; ++lane) {
        uint8_t* to = out + ((top + lane) * blocks + block) * Type::kBytes;
        UNROLL for (int i = 0; i < Type::kBytes; ++i) to[i] = bytes[i][lane];
      }
    }
  }
  return true;
}

}  // namespace pintpot::ISA::quantization
