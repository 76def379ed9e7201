#version 460
// Reads 32 KiB in each workgroup, to measure the ceiling on decode. Grid: those runs.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint results;
  Virtual x;
};

#include "common.glsl"

void main() {
  // A run that began near a block's end would leave the block, so each word is located.
  uvec4 seen = uvec4(0);
  UNROLLED(i, 8)
    seen ^= Words4(locate(x, WORKGROUP * 128 + i * 16 + THREAD / 16, 256)).at[THREAD % 16];
  if (seen == uvec4(1, 2, 3, 4)) WORD(results) = 0;  // so that the loads stay
}
