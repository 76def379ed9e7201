#version 460
// The embedding of each output's guess. Grid: outputs.
#include "prelude.glsl"

CONSTANT(30) uint TYPE = 0;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, width, result_length;
  float scale;
  Address embeddings, codebooks, results;
};

#define EXACT_WEIGHTS  // as the host looks them up for a step that follows no other
#include "common.glsl"
#include "weights.glsl"

void main() {
  Matrix matrix = Matrix(embeddings, 0, width / 32, Address(0), uvec2(0));
  load_table(TYPE);
  barrier();
  for (uint group = THREAD; group < matrix.groups; group += THREADS) {
    Group found = unpack(TYPE, matrix, Words(results).at[WORKGROUP * result_length], group);
    UNROLLED(i, 4)
      store_eight(scratch, x + WORKGROUP * width + 32 * group + 8 * i,
                  weights_of(TYPE, matrix, found, i) * scale);
  }
}
