// 64-bit NEON with the dot product extension. portable.h says what each operation means.
#pragma once

#include <arm_neon.h>

#ifndef ISA
#define ISA neon
#endif
namespace pintpot::ISA {
constexpr int kLanes = 4;
}
#include "simd/vectors.h"

namespace pintpot::ISA {

constexpr bool kSignedDot = true, kFusedDot = true, kFusedFma = true;
constexpr int kGemmTokens = 4;

// A 32-byte vector is a pair of registers.
template <class Half, class Whole>
INLINE Half half(const Whole& whole, int which) {
  return load<Half>(reinterpret_cast<const char*>(&whole) + 16 * which);
}

template <class Whole, class MakeHalf>
INLINE Whole from_halves(MakeHalf make) {
  const decltype(make(0)) halves[2] = {make(0), make(1)};
  return load<Whole>(halves);
}

INLINE float from_half(uint16_t bits) { return load<__fp16>(&bits); }

INLINE uint16_t to_half(float value) {
  const __fp16 rounded = value;
  return load<uint16_t>(&rounded);
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
INLINE float sum(Floats x) { return vaddvq_f32(x); }
INLINE float reduce_max(Floats x) { return vmaxvq_f32(x); }
INLINE float sum8(F32x8 x) { return sum(half<Floats>(x, 0) + half<Floats>(x, 1)); }

INLINE F32x8 fma8(F32x8 a, F32x8 b, F32x8 c) {
  return from_halves<F32x8>(
      [&](int h) { return fma(half<Floats>(a, h), half<Floats>(b, h), half<Floats>(c, h)); });
}

INLINE Floats load_f16(const uint8_t* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Floats load_bf16(const uint8_t* from) {
  return Floats(vshll_n_u16(load<uint16x4_t>(from), 16));
}

INLINE Floats widen4(uint32_t bytes) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))));
}

INLINE Floats load_int8(const uint8_t* from) { return widen4(load<uint32_t>(from)); }

INLINE F32x8 widen(uint64_t bytes) {
  return from_halves<F32x8>([&](int h) { return widen4(bytes >> 32 * h); });
}

INLINE F32x8 sum_each(const F32x8 (&x)[8]) {
  auto folded = [&](int i) { return half<Floats>(x[i], 0) + half<Floats>(x[i], 1); };
  auto two = [&](int i) { return vpaddq_f32(folded(i), folded(i + 1)); };
  return from_halves<F32x8>([&](int h) { return vpaddq_f32(two(4 * h), two(4 * h + 2)); });
}

INLINE F32x8 splat_f16(const uint8_t* from) {
  return from_halves<F32x8>([&](int) { return vdupq_n_f32(load<__fp16>(from)); });
}

INLINE F32x8 gather_f16(const uint8_t* first, size_t stride) {
  return from_halves<F32x8>([&](int h) {
    auto at = [&](int i) { return load<uint16_t>(first + (4 * h + i) * stride); };
    return vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t{at(0), at(1), at(2), at(3)}));
  });
}

INLINE Bytes interleave(Bytes a, Bytes b, bool later) {
  return from_halves<Bytes>([&](int h) {
    const uint32x4_t first = half<uint32x4_t>(a, h), second = half<uint32x4_t>(b, h);
    return later ? vzip2q_u32(first, second) : vzip1q_u32(first, second);
  });
}

INLINE F32x8 repeat_pair(const float* pair) {
  return from_halves<F32x8>([&](int) { return vdupq_n_u64(load<uint64_t>(pair)); });
}

INLINE F32x8 sort_halves(F32x8 x) {
  const Floats a = half<Floats>(x, 0), b = half<Floats>(x, 1);
  return from_halves<F32x8>([&](int h) { return h ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b); });
}

INLINE F32x8 pair_of_halves(const float* sorted) {
  return from_halves<F32x8>([&](int h) { return vdupq_n_u64(load<uint64_t>(sorted + 4 * h)); });
}

INLINE void keep_in_register(auto&) {}

INLINE Bytes round_to_int8(const float* x, float factor) {
  auto four = [&](int i) { return vqmovn_s32(vcvtnq_s32_f32(load<Floats>(x + i) * factor)); };
  auto eight = [&](int i) { return vqmovn_s16(vcombine_s16(four(i), four(i + 4))); };
  return from_halves<Bytes>([&](int h) { return vcombine_s8(eight(16 * h), eight(16 * h + 8)); });
}

INLINE Bytes load_nibbles(const uint8_t* from) {
  const uint8x16_t packed = vld1q_u8(from);
  return from_halves<Bytes>(
      [&](int h) { return h ? vshrq_n_u8(packed, 4) : vandq_u8(packed, vdupq_n_u8(15)); });
}

INLINE Bytes look_up(const int8_t* table, Bytes nibbles) {
  return from_halves<Bytes>(
      [&](int h) { return vqtbl1q_s8(vld1q_s8(table), half<uint8x16_t>(nibbles, h)); });
}

INLINE uint8x8_t spread_byte(uint8_t bits) {
  return vtst_u8(vdup_n_u8(bits), vcreate_u8(0x8040201008040201));
}

INLINE Bytes spread_bits(uint32_t bits) {
  return from_halves<Bytes>([&](int h) {
    return vcombine_u8(spread_byte(bits >> 16 * h), spread_byte(bits >> (16 * h + 8)));
  });
}

INLINE Bytes gather4(const int8_t* codebook, const uint8_t* index) {
  return from_halves<Bytes>([&](int h) {
    auto entry = [&](int i) { return load<uint32_t>(codebook + 4 * index[4 * h + i]); };
    return Words{entry(0), entry(1), entry(2), entry(3)};
  });
}

INLINE Bytes gather4_interleaved(const int8_t* codebook, const uint8_t* index, bool later) {
  return interleave(gather4(codebook, index), gather4(codebook, index + 8), later);
}

INLINE Bytes gather8(const int8_t* codebook, const uint16_t* index) {
  return from_halves<Bytes>([&](int h) {
    return vcombine_s8(vld1_s8(codebook + 8 * index[2 * h]),
                       vld1_s8(codebook + 8 * index[2 * h + 1]));
  });
}

INLINE Words load_quads(auto place) { return load<Words>(place(0)); }

INLINE Words look_up(const int8_t* table, Words nibbles) {
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(nibbles)));
}

template <int kUses>
INLINE Ints add_dots(Ints sums, Words weights, const int8_t* group, int word) {
  const int8x16_t w = int8x16_t(weights), x = vld1q_s8(group + word / 4 * 16);
  switch (word % 4) {
    case 0:
      return vdotq_laneq_s32(sums, w, x, 0);
    case 1:
      return vdotq_laneq_s32(sums, w, x, 1);
    case 2:
      return vdotq_laneq_s32(sums, w, x, 2);
    default:
      return vdotq_laneq_s32(sums, w, x, 3);
  }
}

template <int kBits>
INLINE I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  return from_halves<I32x8>([&](int h) {
    auto part = [&](const Bytes& whole) { return half<int8x16_t>(whole, h); };
    const int32x4_t sums = vdotq_s32(vdupq_n_s32(0), part(first), part(by_first));
    return vdotq_s32(sums, part(second), part(by_second));
  });
}

}  // namespace pintpot::ISA
