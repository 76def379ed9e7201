#version 460
// Adds the experts' results to the stream, each by its share. Grid: rows.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint total, count, width, used, results;
  uint has_shared, shared_results, shared_share, stride;
  uint from_host;
  Address choices, host_results;
};

#include "common.glsl"

void main() {
  uint row = WORKGROUP;
  if (row >= WORD(count)) return;
  for (uint column = 8 * THREAD; column < width; column += 8 * THREADS) {
    uint at = row * width + column;
    Eight sum = load_eight(scratch, total + at);
    if (from_host != 0) sum += load_eight(host_results, at);
    if (has_shared != 0)
      sum += sigmoid(FLOAT(shared_share + row * stride)) * load_eight(scratch, shared_results + at);
    for (uint i = row * used; i < (row + 1) * used; ++i) {
      uvec4 choice = Words4(choices).at[i];
      if (int(choice.y) >= 0)
        sum += uintBitsToFloat(choice.z) * load_eight(scratch, results + i * width + column);
    }
    store_eight(scratch, total + at, sum);
  }
}
