#version 460
// The outputs' rows of the stream. Grid: outputs.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, picks, results, width;
};

#include "common.glsl"

void main() {
  uint from = x + WORD(picks + WORKGROUP) * width;
  for (uint column = 8 * THREAD; column < width; column += 8 * THREADS) {
    store_eight(scratch, results + WORKGROUP * width + column, load_eight(scratch, from + column));
  }
}
