// ggml's types: how each is searched and packed. kernels/quants/ draws the layouts.
#pragma once

#include "kernels/quantize/fit.h"

namespace pintpot::ISA::quantization {

struct Q8_0 {
  static constexpr int kWeights = 32, kBytes = 34;

  // At eight bits a search is not worth its time.
  static void quantize(const Floats* x, const float*, Ints* bytes) {
    Floats peak{};
    for (int i = 0; i < 32; ++i) peak = max(peak, abs(x[i]));
    const Floats inverse = safe_divide(broadcast(1), put_half(bytes, peak / 127));
    for (int i = 0; i < 32; ++i)
      bytes[2 + i] = to_ints(Uniform<-127, 127>::nearest(x[i] * inverse));
  }
};

// 32 weights under one float16, at the start of the block.
template <class Type>
INLINE void fit_small_block(const Floats* x, const float* importance, Ints* half, Ints* codes) {
  Floats cost[32];
  error_weights<32>(x, importance, cost);
  const Floats scale = put_half(half, fit_scale<Type>(x, cost));
  Group<typename Type::Levels, 32, false>(x, cost).put_codes({scale, Floats{}}, codes);
}

// Fifth bits in the order of the weights, then nibbles.
INLINE void put_five_bits(Ints* bytes, const Ints* codes) {
  put_planes<32, 1, 1>(bytes, codes, 4);
  put_planes<32, 16, 4>(bytes + 4, codes);
}

struct Q5_0 {
  static constexpr int kWeights = 32, kBytes = 22, kGroup = 32;
  static constexpr float kPeaks[] = {-16.9, -16.6, -16.3, -16,   -15.7,
                                     -15.4, -15.1, -14.8, -14.4, -14};
  using Levels = Uniform<-16, 15>;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints codes[32];
    fit_small_block<Q5_0>(x, importance, bytes, codes);
    put_five_bits(bytes + 2, codes);
  }
};

struct Q5_1 {
  static constexpr int kWeights = 32, kBytes = 24;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Floats cost[32];
    Ints codes[32];
    error_weights<32>(x, importance, cost);
    const auto [scale, offset] = fit_affine<31>(x, cost);
    const Affine stored{put_half(bytes, scale), put_half(bytes + 2, offset)};
    Group<Uniform<0, 31>, 32, true>(x, cost).put_codes(stored, codes);
    put_five_bits(bytes + 4, codes);
  }
};

inline constexpr float kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

struct Iq4Search {
  static constexpr int kGroup = 32, kScaleLimit = 32;
  static constexpr float kPeaks[] = {-139, -132, -125, -118, -111, -104,
                                     -97,  124,  117,  110,  103,  94};
  using Levels = NonUniform<kIq4Levels>;
};

struct IQ4_NL {
  static constexpr int kWeights = 32, kBytes = 18;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints codes[32];
    fit_small_block<Iq4Search>(x, importance, bytes, codes);
    put_planes<32, 16, 4>(bytes + 2, codes);
  }
};

struct IQ4_XS {
  static constexpr int kWeights = 256, kBytes = 136;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints scales[8], codes[256];
    fit_scaled_block<Iq4Search>(x, importance, bytes, scales, codes);
    for (Ints& scale : scales) scale += 32;
    put_planes<8, 1, 2>(bytes + 2, scales, 4);
    put_planes<8, 1, 4>(bytes + 4, scales);
    put_planes<256, 16, 4>(bytes + 8, codes);
  }
};

struct Q3_K {
  static constexpr int kWeights = 256, kBytes = 110, kGroup = 16, kScaleLimit = 32;
  static constexpr float kPeaks[] = {-6.5, -5.7, -5.1, -4.7, -4.4, -4.15, -3.9, -3.7, -3.5, -3.25,
                                     -3,   -2.7, 5,    4.3,  3.8,  3.45,  3.15, 2.9,  2.6};
  using Levels = Uniform<-4, 3>;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints scales[16], codes[256];
    fit_scaled_block<Q3_K>(x, importance, bytes + 108, scales, codes);
    put_planes<256, 32, 1>(bytes, codes, 2);
    put_planes<256, 32, 2>(bytes + 32, codes);
    for (Ints& scale : scales) scale += 32;
    put_planes<16, 8, 4>(bytes + 96, scales);
    put_planes<16, 4, 2>(bytes + 104, scales, 4);
  }
};

// Q4_K and Q5_K.
template <int bits>
struct WithMinimums {
  static constexpr int kWeights = 256, kBytes = 16 + 32 * bits;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints scales[8], minimums[8], codes[256];
    fit_offset_block<(1 << bits) - 1>(x, importance, bytes, scales, minimums, codes);
    for (int i = 0; i < 4; ++i) {
      bytes[4 + i] = scales[i] | scales[4 + i] >> 4 << 6;
      bytes[8 + i] = minimums[i] | minimums[4 + i] >> 4 << 6;
      bytes[12 + i] = (scales[4 + i] & 15) | (minimums[4 + i] & 15) << 4;
    }
    if constexpr (bits == 5) put_planes<256, 32, 1>(bytes + 16, codes, 4);
    put_planes<256, 32, 4>(bytes + kBytes - 128, codes);
  }
};

struct Q6_K {
  static constexpr int kWeights = 256, kBytes = 210, kGroup = 16, kScaleLimit = 128;
  static constexpr float kPeaks[] = {-32.7,  -32.35, -32,   -31.65, -31.3, -30.95, -30.6,
                                     -30.25, -29.9,  -29.5, -29.1,  -28.7, -28.2,  -27.8};
  using Levels = Uniform<-32, 31>;

  static void quantize(const Floats* x, const float* importance, Ints* bytes) {
    Ints codes[256];
    fit_scaled_block<Q6_K>(x, importance, bytes + 208, bytes + 192, codes);
    put_planes<256, 64, 4>(bytes, codes);
    put_planes<256, 32, 2>(bytes + 128, codes, 4);
  }
};

}  // namespace pintpot::ISA::quantization
