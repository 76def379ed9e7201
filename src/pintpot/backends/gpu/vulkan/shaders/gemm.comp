#version 460
// variants: DOT MATRICES
// A matrix, or a stack of experts, times an operand's rows, in tiles of ROWS by TOKENS.
// Grid: `ways` that share the tokens, in blocks of rows, in experts.
#include "prelude.glsl"

CONSTANT(30) uint TYPE = 0;
CONSTANT(31) uint TOKENS = 16;
CONSTANT(32) bool GROUPED = false;
CONSTANT(33) uint BLOCK_ROWS = 0;
CONSTANT(34) uint BLOCK_GROUPS = 0;
CONSTANT(35) bool BIASED = false;
const uint ROWS = 128;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint operand, results, out_stride, count, height, groups, ways, add;
  uint first_expert, place_bytes, list_length, choices_per_row;
  Virtual weights;
  Address codebooks, scales, places, lists, biases;
};

#include "common.glsl"
#include "weights.glsl"

// Two groups of each row and each token, as records of `operands.glsl`.
const bool CODES =
    (TYPE & 31) > FP8&& GEMM_CODES;  // in the other order, glslc makes a branch of it
const uint LENGTH = CODES ? 3u : 5u, FIRST_TOKEN = 2 * ROWS * LENGTH;
shared uvec4 tiles[2 * (ROWS + TOKENS) * LENGTH];

uint expert, list, first_row, first, members;

uint member(uint token) {
  return GROUPED ? Words(lists).at[list + 1 + first + token] : first + token;
}

void load_tiles(Matrix matrix, uint step) {
  uint row = THREAD / 2, group = step + THREAD % 2, at = (THREAD % 2 * ROWS + row) * LENGTH;
  Group found = unpack(TYPE, matrix, min(first_row + row, height - 1), min(group, groups - 1));
  if (CODES) {
    UNROLLED(i, 2)
      tiles[at + i] = uvec4(found.codes[4 * i], found.codes[4 * i + 1], found.codes[4 * i + 2],
                            found.codes[4 * i + 3]);
    tiles[at + 2] = floatBitsToUint(vec4(found.scales, found.offsets));
  } else {
    UNROLLED(i, 4) tiles[at + i] = to_halves(weights_of(TYPE, matrix, found, i));
  }
  const uint COPIED = CODES ? 3u : 4u;
  for (uint i = THREAD; i < 2 * TOKENS * COPIED; i += THREADS) {
    uint token = i / (2 * COPIED), half_step = i / COPIED % 2;
    uvec4 words = uvec4(0);
    if (first + token < members && step + half_step < groups) {
      uint from = GROUPED ? member(token) / choices_per_row : member(token);
      words = Words4(scratch)
                  .at[operand / 4 + (from * groups + step + half_step) * LENGTH + i % COPIED];
    }
    tiles[FIRST_TOKEN + (half_step * TOKENS + token) * LENGTH + i % COPIED] = words;
  }
}

void emit(uint row, uint token, float value) {
  if (first_row + row >= height || first + token >= members) return;
  uint at = results + member(token) * out_stride + first_row + row;
  if (BIASED) value += Floats(biases).at[expert * height + first_row + row];
  FLOAT(at) = add != 0 ? FLOAT(at) + value : value;
}

#ifdef MATRICES
// The subgroups stand in a grid, and each has DOWN by ACROSS matrices.
const uint SUBGROUPS = THREADS / SUBGROUP;
const uint SIDE_BY_SIDE = LARGER(SUBGROUPS / (ROWS / M), TOKENS / N > 1 ? 2u : 1u);
const uint DOWN = LARGER(ROWS / M * SIDE_BY_SIDE / SUBGROUPS, 1),
           ACROSS = LARGER(TOKENS / N / SIDE_BY_SIDE, 1);
#define OWN_ROW (gl_SubgroupID / SIDE_BY_SIDE * DOWN * M)
#define OWN_TOKEN (gl_SubgroupID % SIDE_BY_SIDE * ACROSS * N)
Sums sums[DOWN * ACROSS];

void clear_sums() {
  UNROLLED(i, DOWN * ACROSS) sums[i] = Sums(0);
}

void accumulate(uint group) {
  UNROLLED(k, 32 / K) {
    Right inputs[ACROSS];
    UNROLLED(t, ACROSS) {
      coopMatLoad(inputs[t], tiles,
                  FIRST_TOKEN + (group * TOKENS + OWN_TOKEN + t * N) * 5 + k * K / 8, 5,
                  BY_COLUMNS);
    }
    UNROLLED(r, DOWN) {
      Left rows;
      coopMatLoad(rows, tiles, (group * ROWS + OWN_ROW + r * M) * 5 + k * K / 8, 5, BY_ROWS);
      UNROLLED(t, ACROSS)
        sums[r * ACROSS + t] = coopMatMulAdd(rows, inputs[t], sums[r * ACROSS + t]);
    }
  }
}

void emit_sums() {
  uint own = gl_SubgroupID * M * N / 4;
  UNROLLED(i, DOWN * ACROSS) {
    barrier();
    coopMatStore(sums[i], tiles, own, M / 4, BY_COLUMNS);
    barrier();
    for (uint at = gl_SubgroupInvocationID; at < M * N; at += SUBGROUP) {
      float value = uintBitsToFloat(tiles[own + at / 4][at % 4]);
      emit(OWN_ROW + i / ACROSS * M + at % M, OWN_TOKEN + i % ACROSS * N + at / M, value);
    }
  }
}
#else
// A thread has four rows, 32 apart, and every eighth token.
const uint ACROSS = TOKENS / 8;
vec4 sums[ACROSS];

void clear_sums() {
  UNROLLED(t, ACROSS) sums[t] = vec4(0);
}

void accumulate(uint group) {
  uint rows = (group * ROWS + THREAD % 32) * LENGTH,
       tokens = FIRST_TOKEN + (group * TOKENS + THREAD / 32) * LENGTH;
#ifdef DOT
  if (CODES) {
    Group own[4];
    UNROLLED(r, 4) {
      uvec4 a = tiles[rows + 96 * r], b = tiles[rows + 96 * r + 1];
      vec4 facts = uintBitsToFloat(tiles[rows + 96 * r + 2]);
      own[r] = Group(uint[8](a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w), facts.xy, facts.zw);
    }
    UNROLLED(t, ACROSS) {
      uvec4 a = tiles[tokens + 24 * t], b = tiles[tokens + 24 * t + 1];
      vec4 facts = uintBitsToFloat(tiles[tokens + 24 * t + 2]);
      UNROLLED(r, 4) sums[t][r] += dot_codes(TYPE, own[r], a, b, facts);
    }
    return;
  }
#endif
  [[dont_unroll]] for (uint quarter = 0; quarter < 4; ++quarter) {
    Eight own[4];
    UNROLLED(r, 4) own[r] = from_halves(tiles[rows + 160 * r + quarter]);
    UNROLLED(t, ACROSS) {
      Eight x = from_halves(tiles[tokens + 40 * t + quarter]);
      UNROLLED(r, 4) sums[t][r] += dot8(own[r], x);
    }
  }
}

void emit_sums() {
  UNROLLED(t, ACROSS)
    UNROLLED(r, 4) emit(THREAD % 32 + 32 * r, THREAD / 32 + 8 * t, sums[t][r]);
}
#endif

void main() {
  uint row_blocks = cdiv(height, ROWS), index = WORKGROUP / ways / row_blocks;
  expert = first_expert + index;
  first_row = WORKGROUP / ways % row_blocks * ROWS;
  first = WORKGROUP % ways * TOKENS;
  list = expert * list_length;
  members = GROUPED ? Words(lists).at[list] : WORD(count);
  if (first >= members) return;
  Address at = locate(weights, GROUPED ? Words(places).at[index] : 0, place_bytes);
  Matrix matrix = in_stack(at, expert, height, groups, scales, uvec2(BLOCK_ROWS, BLOCK_GROUPS));
  load_table(TYPE);
  for (; first < members; first += ways * TOKENS) {
    clear_sums();
    for (uint step = 0; step < groups; step += 2) {
      barrier();
      load_tiles(matrix, step);
      barrier();
      [[dont_unroll]] for (uint group = 0; group < 2; ++group)
        accumulate(group);
    }
    emit_sums();
  }
}
