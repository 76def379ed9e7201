#version 460
// variants: DOT
// Adds a token's routed experts and its shared one to the stream. Grid: blocks of rows; tokens.
#include "prelude.glsl"

CONSTANT(30) uint WIDTH = 32;
CONSTANT(31) uint HEIGHT = 32;
CONSTANT(32) uint USED = 0;          // 0 if the CPU has them all
CONSTANT(33) uint SHARED_WIDTH = 0;  // 0 if there is no shared expert
CONSTANT(34) bool BIASED = false;
CONSTANT(40) uint DOWN_TYPE = 0;
CONSTANT(41) uint DOWN_BLOCK_ROWS = 0;
CONSTANT(42) uint DOWN_BLOCK_GROUPS = 0;
CONSTANT(43) uint SHARED_TYPE = 0;
CONSTANT(44) uint SHARED_BLOCK_ROWS = 0;
CONSTANT(45) uint SHARED_BLOCK_GROUPS = 0;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint inner, total, count, down_bytes;
  uint shared_gates, shared_ups, shared_share, stride;
  Virtual downs;
  Address choices, codebooks, down_scales, shared_down, shared_scales, biases;
};

#include "matvec.glsl"

shared uvec4 found[LARGER(USED, 1)];  // each choice's matrix, number and place

bool find_segment(uint segment, inout Matrix matrix) {
  uvec4 choice = found[segment];
  matrix = in_stack(choice.xy, choice.z, HEIGHT, WIDTH / 32, down_scales, matrix.block);
  return int(choice.w) >= 0;
}

void main() {
  uint token = gl_WorkGroupID.y, first_row = WORKGROUP * ROWS;
  if (token >= WORD(count)) return;
  if (THREAD < USED) {
    uvec4 choice = Words4(choices).at[token * USED + THREAD];
    found[THREAD] = uvec4(locate(downs, max(int(choice.y), 0), down_bytes), choice.xy);
  }
  clear_sums();
  if (SHARED_WIDTH > 0) {
    uvec2 block = uvec2(SHARED_BLOCK_ROWS, SHARED_BLOCK_GROUPS);
    Source source =
        Source(GATED, shared_gates + token * stride, shared_ups + token * stride, Address(0));
    multiply(SHARED_TYPE, Matrix(shared_down, HEIGHT, SHARED_WIDTH / 32, shared_scales, block), 1,
             first_row, source, false);
    float share = sigmoid(FLOAT(shared_share + token * stride));
    UNROLLED(i, SUMS) sums[i] *= share;
  }
  if (USED > 0) {
    Matrix matrix = Matrix(Address(0), HEIGHT, WIDTH / 32, Address(0),
                           uvec2(DOWN_BLOCK_ROWS, DOWN_BLOCK_GROUPS));
    barrier();
    if (USED > 1 || find_segment(0, matrix)) {
      multiply(DOWN_TYPE, matrix, USED, first_row,
               Source(PLAIN, inner + token * USED * WIDTH, 0, Address(0)), false);
    }
  }
  float sum = reduce(WIDTH);
  uint row = first_row + THREAD;
  if (THREAD >= ROWS || row >= HEIGHT) return;
  for (uint rank = 0; BIASED && rank < USED; ++rank) {
    uvec4 choice = Words4(choices).at[token * USED + rank];
    if (int(choice.y) >= 0)
      sum += uintBitsToFloat(choice.z) * Floats(biases).at[choice.x * HEIGHT + row];
  }
  FLOAT(total + token * HEIGHT + row) += sum;
}
