#version 460
// Stores keys and values. Grid: blocks of a span's heads; spans.
#extension GL_EXT_shader_16bit_storage : require
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint keys, values, records, spans, page_tables, table_length, page_bytes, overflow;
  Virtual pages;
  Address rope, gains;
};

#define WIDEST_TEAM (HEAD_SIZE / 8)
#include "common.glsl"
#include "teams.glsl"
#include "codecs.glsl"
#include "heads.glsl"

void main() {
  Span span = span_at(spans + gl_WorkGroupID.y * RECORD);
  uint first = WORKGROUP * THREADS / TEAM, index = first + THREAD / TEAM,
       all = span.count * KV_HEADS;
  if (first < all)
    store_head(span, gl_WorkGroupID.y, min(index, all - 1) / KV_HEADS, index % KV_HEADS,
               index < all);
}
