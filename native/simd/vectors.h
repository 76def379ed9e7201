// Vector types and the helpers that need no intrinsics. The including header has set kLanes, the
// floats in a native vector. The 32-byte types match the 32-weight groups of the file formats.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#ifndef LOOP  // for what is a few instructions here, and a long loop in other sets
#define LOOP INLINE
#endif
#ifdef __clang__  // which unrolls by a count too late to keep arrays in registers
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace pintpot::ISA {

using Bytes = uint8_t __attribute__((vector_size(32)));
using I16x16 = int16_t __attribute__((vector_size(32)));
using U16x16 = uint16_t __attribute__((vector_size(32)));
using U32x4 = uint32_t __attribute__((vector_size(16)));
using U32x8 = uint32_t __attribute__((vector_size(32)));
using I32x8 = int32_t __attribute__((vector_size(32)));
using F32x8 = float __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Nothing in a file is aligned, so every access is a memcpy.
template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class Vector, class T>
INLINE Vector splat(T value) {
  return value - Vector{};
}

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

// SHUFFLE(a, b, lanes...) picks from the lanes of a and then b.
#if __has_builtin(__builtin_shufflevector)
#define SHUFFLE __builtin_shufflevector
#else  // GCC 11
#define SHUFFLE(a, b, ...) shuffle<__VA_ARGS__>(a, b)

template <int... kPicks, class Vector>
INLINE auto shuffle(Vector a, Vector b) {
  if constexpr (sizeof...(kPicks) * sizeof a[0] == sizeof a) {
    return __builtin_shuffle(a, b, decltype(a == b){kPicks...});
  } else {
    return U32x8{(kPicks < 4 ? a : b)[kPicks % 4]...};  // the only other case is two U32x4
  }
}
#endif

INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE F32x8 abs8(F32x8 x) { return F32x8(U32x8(x) & 0x7fffffff); }
INLINE F32x8 to_floats(I32x8 x) { return __builtin_convertvector(x, F32x8); }

// Stops the compiler from keeping an array in registers and picking it apart with shuffles, when
// plain loads would be cheaper.
template <class T>
INLINE void keep_in_memory(T& array) {
  asm("" : "+m"(array));
}

}  // namespace pintpot::ISA
