// AVX2 with AVX-VNNI, as Intel's desktop chips have it. portable.h says what each operation means.
#pragma once

#define ISA avx_vnni
#include "simd/x86_256.h"

// A test's build takes AVX-512's encoding of the same instructions, which more CPUs have.
#ifdef PINTPOT_EMULATE_AVX_VNNI
#define VNNI(instruction) instruction " %2, %1, %0"
#else
#define VNNI(instruction) "%{vex%} " instruction " %2, %1, %0"
#endif

#ifdef __clang__  // which, given the choice, passes a register through the stack
#define REGISTER_OR_MEMORY "x"
#else
#define REGISTER_OR_MEMORY "xm"
#endif

namespace pintpot::ISA {

constexpr bool kFusedDot = true;
constexpr int kGemmTokens = 2;

template <int kUses>
INLINE Ints add_dots(Ints sums, Words weights, const int8_t* group, int word) {
  asm(VNNI("vpdpbusd") : "+x"(sums) : "x"(weights), "x"(broadcast_word(group + 4 * word)));
  return sums;
}

template <int kBits>
INLINE I32x8 dot_int8(Bytes first, Bytes by_first, Bytes second, Bytes by_second) {
  I32x8 sums = {};
  asm(VNNI("vpdpbusd") : "+x"(sums) : "x"(first), REGISTER_OR_MEMORY(by_first));
  asm(VNNI("vpdpbusd") : "+x"(sums) : "x"(second), REGISTER_OR_MEMORY(by_second));
  return sums;
}

INLINE Words add_dot_int16(Words total, Words a, Words b) {
  asm(VNNI("vpdpwssd") : "+x"(total) : "x"(a), "x"(b));
  return total;
}

}  // namespace pintpot::ISA
