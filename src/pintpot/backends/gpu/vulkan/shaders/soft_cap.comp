#version 460
// x = cap * tanh(x / cap), which at a cap of 0 clears x. Grid: blocks of values.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, size;
  float cap;
};

#include "common.glsl"

void main() {
  uint at = x / 4 + WORKGROUP * THREADS + THREAD;
  if (4 * at >= x + size) return;
  Floats4(scratch).at[at] =
      cap == 0 ? vec4(0) : cap * tanh(within(Floats4(scratch).at[at] / cap, 10));
}
