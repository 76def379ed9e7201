#version 460
// variants: DOT
// Up to four matrices that share an input, each of its own type. Grid: blocks of tokens in blocks
// of rows, so that the workgroups that share weights run together.
#include "prelude.glsl"

CONSTANT(30) uint WIDTH = 32;
CONSTANT(31) uint OUT_STRIDE = 0;
CONSTANT(32) bool ADD = false;
CONSTANT(33) bool BIASED = false;

// Its first byte, its first scale, and the rows and groups that share a scale.
#define PART(n, id)                         \
  CONSTANT(id) uint TYPE_##n = 0;           \
  CONSTANT(id + 1) uint HEIGHT_##n = 0;     \
  CONSTANT(id + 2) uint BYTE_##n = 0;       \
  CONSTANT(id + 3) uint SCALE_##n = 0;      \
  CONSTANT(id + 4) uint BLOCK_ROWS_##n = 0; \
  CONSTANT(id + 5) uint BLOCK_GROUPS_##n = 0;
PART(0, 40)
PART(1, 50)
PART(2, 60)
PART(3, 70)

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint x, other, results, count, token_blocks;
  Address weights, codebooks, scales, gains, biases;
  uint for_floats, for_quants, for_rotated;  // from `prepare.comp`, if there are several tokens
};

#include "matvec.glsl"

bool find_segment(uint segment, inout Matrix matrix) { return true; }

uint first_token, tokens, block, column, height;

// Counts `block` down through the parts, until it falls in one.
void try_part(uint type, uint rows, uint first_byte, uint first_scale, uvec2 scale_block) {
  if (rows == 0 || height != 0) return;
  if (block >= cdiv(rows, ROWS)) {
    block -= cdiv(rows, ROWS);
    column += rows;
    return;
  }
  Matrix matrix = Matrix(plus(weights, first_byte), rows, WIDTH / 32, plus(scales, 4 * first_scale),
                         scale_block);
  Source source = Source(SOURCE, x, other, gains);
  if (TOKENS > 1) {
    source.x = is_float(type) ? for_floats : is_rotated(type) ? for_rotated : for_quants;
    source.x += 4 * first_token * matrix.groups * RECORD_LENGTH(meets_codes(type));
    source.other = tokens - 1;
  }
  multiply(type, matrix, 1, block * ROWS, source, false);
  height = rows;
}

#define TRY(n) \
  try_part(TYPE_##n, HEIGHT_##n, BYTE_##n, SCALE_##n, uvec2(BLOCK_ROWS_##n, BLOCK_GROUPS_##n))

void main() {
  first_token = TOKENS == 1 ? 0 : WORKGROUP % token_blocks * TOKENS;
  block = TOKENS == 1 ? WORKGROUP : WORKGROUP / token_blocks;
  uint all = TOKENS == 1 ? 1 : WORD(count);
  if (first_token >= all) return;
  tokens = min(TOKENS, all - first_token);
  column = height = 0;
  clear_sums();
  TRY(0);
  TRY(1);
  TRY(2);
  TRY(3);
  float total = reduce(WIDTH);
  uint token = THREAD / ROWS, row = block * ROWS + THREAD % ROWS;
  uint at = results + (first_token + token) * OUT_STRIDE + column + row;
  if (token >= tokens || row >= height) return;
  if (BIASED) total += Floats(biases).at[column + row];
  FLOAT(at) = ADD ? FLOAT(at) + total : total;
}
