// TQ4_1S: half scale of the first 16 rotated weights | half scale of the rest | 32 nibbles.
// The format defines its own search, down to the order of the sums, and takes no importance.
#pragma once

#include "kernels/quantize/fit.h"

namespace pintpot::ISA::quantization {

inline constexpr float kTq4Levels[16] = {
    -2.732590f, -2.069017f, -1.618046f, -1.256231f, -0.942340f, -0.656759f, -0.388048f, -0.128395f,
    0.128395f,  0.388048f,  0.656759f,  0.942340f,  1.256231f,  1.618046f,  2.069017f,  2.732590f};

struct TQ4_1S {
  static constexpr int kWeights = 32, kBytes = 20;
  using Levels = NonUniform<kTq4Levels>;

  static void quantize(const Floats* x, const float*, Ints* bytes) {
    Floats rotated[32], scales[2];
    rotate(x, rotated);
    first_guess(rotated, scales);
    Ints codes[32];
    for (int h = 0; h < 2; ++h) {
      const Floats* half = rotated + 16 * h;
      for (int round = 0; round < 6; ++round) scales[h] = refit(half, scales[h]);
      const Floats by = inverse(scales[h]);
      for (int i = 0; i < 16; ++i) codes[16 * h + i] = Levels::code(half[i] * by);
      put_half(bytes + 2 * h, scales[h]);
    }
    put_planes<32, 1, 4>(bytes + 4, codes);
  }

 private:
  static INLINE Floats inverse(Floats scale) { return scale > 1e-10f ? 1 / scale : Floats{}; }

  static void rotate(const Floats* x, Floats* r) {
    static constexpr char kSigns[] = "+-+-++-+--+-++-+--+-+--+-++-+--+";
    for (int i = 0; i < 32; ++i) r[i] = kSigns[i] == '-' ? -x[i] : x[i];
    for (int stride = 1; stride < 32; stride *= 2) {
      for (int first = 0; first < 32; first += 2 * stride) {
        for (int i = first; i < first + stride; ++i) {
          const Floats a = r[i], b = r[i + stride];
          r[i] = a + b, r[i + stride] = a - b;
        }
      }
    }
    for (int i = 0; i < 32; ++i) r[i] *= 0.17677669529663688f;
  }

  // Each half's RMS, times the one factor that suits both best.
  static void first_guess(const Floats* r, Floats* scales) {
    for (int h = 0; h < 2; ++h) {
      Floats squares{};
      for (int i = 16 * h; i < 16 * h + 16; ++i) squares += r[i] * r[i];
      scales[h] = sqrt_lanes(squares / 16);
    }
    Best best;
    for (const float factor : {0.6f, 0.7f, 0.8f, 0.9f, 1.f, 1.1f, 1.2f, 1.35f, 1.5f}) {
      Floats error{};
      for (int h = 0; h < 2; ++h) {
        const Floats scale = scales[h] * factor, by = inverse(scale);
        for (int i = 16 * h; i < 16 * h + 16; ++i) {
          const Floats miss = r[i] - Levels::nearest(r[i] * by) * scale;
          error += miss * miss;
        }
      }
      best.offer({broadcast(factor), Floats{}}, error);
    }
    for (int h = 0; h < 2; ++h) scales[h] *= best.fit.scale;
  }

  static Floats refit(const Floats* half, Floats scale) {
    const Floats by = inverse(scale);
    Floats products{}, squares{};
    for (int i = 0; i < 16; ++i) {
      const Floats level = Levels::nearest(half[i] * by);
      products += half[i] * level, squares += level * level;
    }
    return products / squares;
  }
};

}  // namespace pintpot::ISA::quantization
