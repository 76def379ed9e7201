#version 460
// variants: DOT
// One choice's gates and ups, activated and weighted. Grid: blocks of rows; ranks; tokens.
#include "prelude.glsl"

CONSTANT(30) uint WIDTH = 32;
CONSTANT(31) uint HEIGHT = 32;
CONSTANT(32) bool ROUTES = false;  // each workgroup routes for itself, which saves a dispatch
CONSTANT(33) bool BIASED = false;  // `biases` has every expert's gates', then their ups'
CONSTANT(40) uint GATE_TYPE = 0;
CONSTANT(41) uint GATE_BLOCK_ROWS = 0;
CONSTANT(42) uint GATE_BLOCK_GROUPS = 0;
CONSTANT(43) uint UP_TYPE = 0;
CONSTANT(44) uint UP_BLOCK_ROWS = 0;
CONSTANT(45) uint UP_BLOCK_GROUPS = 0;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, stride, logits, logits_stride, inner, count, gate_bytes, up_bytes;
  Virtual gates, ups;
  Address choices, codebooks, gate_scales, up_scales, gains, biases, expert_scales;
};

#include "matvec.glsl"
#include "routing.glsl"

bool find_segment(uint segment, inout Matrix matrix) { return true; }

void main() {
  uint rank = gl_WorkGroupID.y, token = gl_WorkGroupID.z, first_row = WORKGROUP * ROWS;
  if (token >= WORD(count)) return;
  uvec4 choice;
  if (ROUTES) {
    choose_experts(logits + token * logits_stride);
    choice = uvec4(best_experts[rank], best_experts[rank], floatBitsToUint(share_of(rank)), 0);
    if (first_row == 0 && THREAD == 0) Words4(choices).at[token * USED + rank] = choice;
  } else {
    choice = Words4(choices).at[token * USED + rank];
    if (int(choice.y) < 0) return;
  }
  Source source = Source(SOURCE, x + token * stride, 0, gains);
  Matrix gate = in_stack(locate(gates, choice.y, gate_bytes), choice.x, HEIGHT, WIDTH / 32,
                         gate_scales, uvec2(GATE_BLOCK_ROWS, GATE_BLOCK_GROUPS));
  Matrix up = in_stack(locate(ups, choice.y, up_bytes), choice.x, HEIGHT, WIDTH / 32, up_scales,
                       uvec2(UP_BLOCK_ROWS, UP_BLOCK_GROUPS));
  clear_sums();
  multiply(GATE_TYPE, gate, 1, first_row, source, false);
  float gated = reduce(WIDTH);
  bool alike = meets_codes(GATE_TYPE) == meets_codes(UP_TYPE) &&
               is_rotated(GATE_TYPE) == is_rotated(UP_TYPE);
  clear_sums();
  multiply(UP_TYPE, up, 1, first_row, source, alike && WIDTH / 32 <= STAGED);
  float raised = reduce(WIDTH);
  uint row = first_row + THREAD;
  if (THREAD >= ROWS || row >= HEIGHT) return;
  if (BIASED) {
    gated += Floats(biases).at[choice.x * HEIGHT + row];
    raised += Floats(biases).at[(EXPERTS + choice.x) * HEIGHT + row];
  }
  FLOAT(inner + (token * USED + rank) * HEIGHT + row) =
      glu(vec4(gated), vec4(raised)).x * uintBitsToFloat(choice.z);
}
