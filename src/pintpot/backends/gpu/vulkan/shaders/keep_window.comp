#version 460
// Copies a long span's last pages from the scratch space into its window's ring.
// Grid: pages, from the last back; spans.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint spans, overflow, ring_pages, bytes, slot_bytes;
  Virtual rings;
};

#include "common.glsl"

void main() {
  Span span = span_at(spans + gl_WorkGroupID.y * RECORD);
  uint own = span.start / PAGE_TOKENS, last = (span.start + span.count - 1) / PAGE_TOKENS;
  if (last <= own + WORKGROUP) return;
  uint page = last - WORKGROUP,
       place = span.first_row / PAGE_TOKENS + gl_WorkGroupID.y + page - own - 1;
  Address from = plus(scratch, 4 * overflow + place * bytes);
  Address to = plus(locate(rings, span.slot, slot_bytes), page % ring_pages * bytes);
  for (uint i = THREAD; i < bytes / 16; i += THREADS) Words4(to).at[i] = Words4(from).at[i];
}
