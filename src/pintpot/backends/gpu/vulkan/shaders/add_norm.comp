#version 460
// total = (total + norm(x)) * scale. Grid: rows.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint total, x, stride, width;
  float scale;
  Address gains;
};

#define WIDEST_TEAM THREADS
#include "common.glsl"
#include "teams.glsl"
#include "sources.glsl"

void main() {
  Source source = Source(NORMED, x + WORKGROUP * stride, 0, gains);
  float factor = norm_factor(source.x, width), squares;
  for (uint column = 8 * THREAD; column < width; column += 8 * THREADS) {
    uint at = total + WORKGROUP * width + column;
    store_eight(scratch, at,
                (load_eight(scratch, at) + read_source(source, column, squares) * factor) * scale);
  }
}
