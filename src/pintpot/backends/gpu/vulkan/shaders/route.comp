#version 460
// Routes each row, and tells the CPU if experts are in RAM. Grid: rows.
//
// A choice is one token's use of one expert, in four words: the expert's number, its place on this
// GPU or -1, and its share.
#include "prelude.glsl"

CONSTANT(30) uint WIDTH = 32;
CONSTANT(31) bool SENDS_INPUTS = false;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint logits, logits_stride, count, x, stride;
  uint staged_rows;  // the routing of this many of the last rows goes to the host
  Address choices, places, gains, expert_scales, staged_choices, staged_shares, staged_inputs;
};

#define WIDEST_TEAM THREADS
#include "common.glsl"
#include "teams.glsl"
#include "sources.glsl"
#include "routing.glsl"

void main() {
  uint row = WORKGROUP, rows = WORD(count), first_staged = rows - min(rows, staged_rows);
  if (row >= rows) return;
  choose_experts(logits + row * logits_stride);
  if (THREAD < USED) {
    uint expert = best_experts[THREAD];
    float share = share_of(THREAD);
    Words4(choices).at[row * USED + THREAD] =
        uvec4(expert, Words(places).at[expert], floatBitsToUint(share), 0);
    if (row >= first_staged) {
      Words(staged_choices).at[(row - first_staged) * USED + THREAD] = expert;
      Floats(staged_shares).at[(row - first_staged) * USED + THREAD] = share;
    }
  }
  if (!SENDS_INPUTS) return;
  Source source = Source(SOURCE, x + row * stride, 0, gains);
  float factor = SOURCE == NORMED ? norm_factor(source.x, WIDTH) : 1, squares;
  for (uint column = 8 * THREAD; column < WIDTH; column += 8 * THREADS) {
    store_eight(staged_inputs, row * WIDTH + column, read_source(source, column, squares) * factor);
  }
}
