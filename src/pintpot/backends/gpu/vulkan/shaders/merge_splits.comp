#version 460
// Joins attention's splits, turns the result back, and gates it. Grid: blocks of heads; spans.
#extension GL_EXT_shader_16bit_storage : require
#include "prelude.glsl"

CONSTANT(30) uint HEADS = 1;
CONSTANT(31) uint WAYS = 1;  // teams that share a head's splits
CONSTANT(32) bool GATED = false;
CONSTANT(33) bool HAS_SINKS = false;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint queries, stride, spans, partials, weights, splits, shortest, longest, results;
  Address sinks;
};

#define WIDEST_TEAM (WAYS * HEAD_SIZE / 8)
#include "common.glsl"
#include "teams.glsl"
#include "codecs.glsl"
#include "splits.glsl"

void main() {
  Span span = span_at(spans + gl_WorkGroupID.y * RECORD);
  uint first = WORKGROUP * THREADS / (WAYS * TEAM), all = span.count * HEADS;
  if (first >= all) return;
  uint index = first + THREAD / (WAYS * TEAM), way = THREAD / TEAM % WAYS;
  uint row = span.first_row + min(index, all - 1) / HEADS, head = index % HEADS;
  uint used = min(splits, cdiv(depth_of(span), split_length(span)));

  float sink = HAS_SINKS ? Floats(sinks).at[head] * log2(exp(1.0)) : LOWEST;
  vec4 peak = vec4(sink), total = vec4(0);
  for (uint split = way; split < used; split += WAYS)
    peak = max(peak, FLOAT(weights + (row * splits + split) * HEADS + head));
  EACH_DISTANCE(distance, WAYS) peak = max(peak, exchange(peak, distance * TEAM));
  Eight sum = ZEROS;
  for (uint split = way; split < used; split += WAYS) {
    uint at = (row * splits + split) * HEADS + head;
    float weight = exp2(FLOAT(weights + at) - peak.x);
    sum += weight * load_eight(scratch, partials + at * HEAD_SIZE + 8 * MEMBER);
    total += weight;
  }
  EACH_DISTANCE(distance, WAYS) {
    sum += Eight(exchange(sum[0], distance * TEAM), exchange(sum[1], distance * TEAM));
    total += exchange(total, distance * TEAM);
  }
  sum /= total.x + (HAS_SINKS ? exp2(sink - peak.x) : 0);
  if (VALUE_ROTATED) sum = rotate(sum, true);
  if (GATED)
    sum = matrixCompMult(
        sum, sigmoid(load_eight(scratch,
                                queries + row * stride + (2 * head + 1) * HEAD_SIZE + 8 * MEMBER)));
  if (index < all && way == 0)
    store_eight(scratch, results + (row * HEADS + head) * HEAD_SIZE + 8 * MEMBER, sum);
}
