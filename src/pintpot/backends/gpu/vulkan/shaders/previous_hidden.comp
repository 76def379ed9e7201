#version 460
// For an MTP layer. A slot keeps the hidden states of its last tokens in a ring, which turns with
// the convolutions'. Grid: a span's tokens; spans.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint states, width, spans, records, results, ring_length, slot_bytes;
  // 0 gives each row the state before it, and so each snapshot. 1 keeps those that a rewind can
  // return to, counting from the last token back.
  uint keeps;
  Virtual rings;
};

#include "common.glsl"

void main() {
  Span span = span_at(spans + gl_WorkGroupID.y * RECORD);
  if (WORKGROUP >= span.count) return;
  uint token = keeps != 0 ? span.count - 1 - WORKGROUP : WORKGROUP, row = span.first_row + token;
  Address ring = locate(rings, span.slot, slot_bytes);
  int snapshot = token > 0 ? INT(records + (row - 1) * RECORD + SNAPSHOT) : -1;
  for (uint column = 8 * THREAD; column < width; column += 8 * THREADS) {
    if (keeps != 0) {
      store_eight(ring, (span.cursor + token) % ring_length * width + column,
                  load_eight(scratch, states + row * width + column));
      continue;
    }
    Eight state = ZEROS;
    if (token > 0)
      state = load_eight(scratch, states + (row - 1) * width + column);
    else if (span.start > 0)
      state = load_eight(ring, (span.cursor + ring_length - 1) % ring_length * width + column);
    store_eight(scratch, results + row * width + column, state);
    if (snapshot >= 0)
      store_eight(locate(rings, max(snapshot, 0), slot_bytes), (ring_length - 1) * width + column, state);
  }
}
