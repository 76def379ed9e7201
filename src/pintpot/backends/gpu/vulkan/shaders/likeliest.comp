#version 460
// See `SamplingRecorder.send_likeliest`. Grid: blocks; rows.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint logits, stride, width, block_size, results;
};

#include "common.glsl"
#include "best_logit.glsl"

void main() {
  uint row = logits + gl_WorkGroupID.y * stride, first = WORKGROUP * block_size,
       end = min(first + block_size, width);
  ivec2 best = best_between(row, first, end, NO_CEILING);
  float total = 0;
  for (uint id = first + THREAD; id < end; id += THREADS)
    total += exp(FLOAT(row + id) - logit_of(best));
  total = team_sum(total, THREADS);
  uint at = results + 3 * (gl_WorkGroupID.y * cdiv(width, block_size) + WORKGROUP);
  if (THREAD < 3) FLOAT(at + THREAD) = vec3(best.y, logit_of(best), total)[THREAD];
}
