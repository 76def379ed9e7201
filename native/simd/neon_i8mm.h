// NEON with the int8 matrix multiply extension, which only the GEMM uses.
#pragma once

#define ISA neon_i8mm
#define PINTPOT_I8MM
#include "simd/neon.h"

namespace pintpot::ISA {

INLINE Words load_eights(const int8_t* first, const int8_t* second) {
  return Words(vcombine_s8(vld1_s8(first), vld1_s8(second)));
}

// a and b are each two rows of eight bytes. Lane 2i + j gains row i of a times row j of b.
INLINE Ints add_square(Ints sums, Words a, Words b) {
  return vmmlaq_s32(sums, int8x16_t(a), int8x16_t(b));
}

}  // namespace pintpot::ISA
