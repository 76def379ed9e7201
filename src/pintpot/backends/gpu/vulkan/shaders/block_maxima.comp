#version 460
// The best key in each of a row's THREADS blocks of logits. Grid: blocks; outputs.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint logits, stride, block_size;
  Address selections, maxima;
};

#include "common.glsl"
#include "selections.glsl"
#include "best_logit.glsl"

void main() {
  uint first = WORKGROUP * block_size;
  ivec2 best = best_between(logits + OUTPUT * stride, first,
                            min(first + block_size, setting(LIMIT)), NO_CEILING);
  if (THREAD == 0) Words2(maxima).at[OUTPUT * THREADS + WORKGROUP] = uvec2(best);
}
