#version 460
// Makes operands of a source's rows, or stores them as floats. Grid: rows.
#include "prelude.glsl"

CONSTANT(30) uint WIDTH = 32;
CONSTANT(31) uint WANTED = 0;  // bits: for float weights, quantised ones, rotated ones; as floats
CONSTANT(32) bool FOR_GEMM = false;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, other, stride, other_stride, out_stride;
  uint count, each;  // there are `each` rows for each of the step's
  uint for_floats, for_quants, for_rotated, results;
  Address gains;
};

#define WIDEST_TEAM THREADS
#include "common.glsl"
#include "teams.glsl"
#include "sources.glsl"
#include "operands.glsl"

void main() {
  uint row = WORKGROUP;
  if (row >= WORD(count) * each) return;
  Source source = Source(SOURCE, x + row * stride, other + row * other_stride, gains);
  float factor = SOURCE == NORMED ? norm_factor(source.x, WIDTH) : 1;
  for (uint first = 0; first < WIDTH; first += 8 * THREADS) {
    uint column = first + 8 * THREAD;
    float squares;
    Eight values = read_source(source, min(column, WIDTH - 8), squares) * factor;
    if ((WANTED & 8) != 0 && column < WIDTH)
      store_eight(scratch, results + row * out_stride + column, values);
    UNROLLED(form, 3) {
      if ((WANTED >> form & 1) == 0) continue;
      bool codes = form > 0 && (FOR_GEMM ? GEMM_CODES : MATVEC_CODES);
      Encoded made = encode(values, dot8(values, values), codes, form == 2, !FOR_GEMM);
      uint words = RECORD_LENGTH(codes), at = uvec3(for_floats, for_quants, for_rotated)[form] / 4 +
                                              (row * (WIDTH / 32) + column / 32) * words;
      if (column < WIDTH && made.has_words) Words4(scratch).at[at + made.place] = made.words;
      if (column < WIDTH && THREAD % 4 == 0) Words4(scratch).at[at + words - 1] = made.facts;
    }
  }
}
