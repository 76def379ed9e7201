// Multiplies a few rows of a matrix by up to eight tokens.
//
// A thread takes one group of 32 weights in each of ROW_TILES tiles that lie above one another, so
// 64 neighbours read whole lines. The input is rounded into shared memory, STAGED groups at a time.

CONSTANT(20) uint TOKENS = 1;
CONSTANT(21) uint ROW_TILES = 1;
CONSTANT(22) uint STAGED = 32;
CONSTANT(23) bool ANY_FLOATS = true;  // among the matrices
const uint ROWS = 8 * ROW_TILES, SUMS = ROW_TILES * TOKENS + 1;

#define WIDEST_TEAM (HEAD_SIZE / 8)
#define SPARE_WORDS LARGER(64 * SUMS, WIDEST_TEAM > SUBGROUP ? 4 * THREADS : 1)
#include "common.glsl"
#include "teams.glsl"
#include "sources.glsl"
#include "operands.glsl"
#include "weights.glsl"

shared uvec4 staged[TOKENS * STAGED * RECORD_LENGTH(MATVEC_CODES && !ANY_FLOATS)];
float sums[SUMS];  // [token][tile], then the input's squares

// The shader supplies this. A row of the input may run through several matrices, side by side.
// It returns false for one that is not on this GPU.
bool find_segment(uint segment, inout Matrix matrix);

bool meets_codes(uint type) { return MATVEC_CODES && !is_float(type); }

void stage_source(uint type, Source source, uint first, uint count) {
  uint words = RECORD_LENGTH(meets_codes(type));
  for (uint done = 0; done < count; done += THREADS / 4) {
    uint group = done + THREAD / 4, column = 32 * (first + min(group, count - 1)) + THREAD % 4 * 8;
    float squares;
    Eight x = read_source(source, column, squares);
    Encoded made = encode(x, squares, meets_codes(type), is_rotated(type), true);
    if (group < count && made.has_words) staged[group * words + made.place] = made.words;
    if (group < count && THREAD % 4 == 0) staged[group * words + words - 1] = made.facts;
  }
}

// Several tokens come as operands. `source.other` is the last token that the step has.
void stage_operands(uint type, Source source, uint groups, uint first, uint count) {
  uint words = RECORD_LENGTH(meets_codes(type));
  for (uint i = THREAD; i < TOKENS * STAGED * words; i += THREADS) {
    uint token = min(i / (STAGED * words), source.other), at = i % (STAGED * words);
    if (at < count * words)
      staged[i] = Words4(scratch).at[source.x / 4 + (token * groups + first) * words + at];
  }
}

void accumulate(uint type, Matrix matrix, uint first_row, uint group, uint record) {
  Group weights[ROW_TILES];
  UNROLLED(r, ROW_TILES) {
    weights[r] =
        unpack(type, matrix, min(first_row + 8 * r + THREAD / 4 % 8, matrix.height - 1), group);
  }
  uint words = RECORD_LENGTH(meets_codes(type));
  sums[SUMS - 1] += uintBitsToFloat(staged[record * words + words - 1].w);
#ifdef DOT
  if (meets_codes(type)) {
    UNROLLED(t, TOKENS) {
      uint at = (t * STAGED + record) * 3;
      uvec4 first = staged[at], second = staged[at + 1];
      vec4 facts = uintBitsToFloat(staged[at + 2]);
      UNROLLED(r, ROW_TILES)
        sums[t * ROW_TILES + r] += dot_codes(type, weights[r], first, second, facts);
    }
    return;
  }
#endif
  UNROLLED(quarter, 4) {
    Eight eights[ROW_TILES];
    UNROLLED(r, ROW_TILES) eights[r] = weights_of(type, matrix, weights[r], quarter);
    UNROLLED(t, TOKENS) {
      uint at = (t * STAGED + record) * 5;
      Eight x = from_halves(staged[at + quarter]);
      float scale = uintBitsToFloat(staged[at + 4].x);
      UNROLLED(r, ROW_TILES) sums[t * ROW_TILES + r] += scale * dot8(eights[r], x);
    }
  }
}

void clear_sums() {
  UNROLLED(i, SUMS) sums[i] = 0;
}

// Adds to the sums. With `is_staged`, the last call has left the whole input as this one wants it.
void multiply(uint type, Matrix matrix, uint segments, uint first_row, Source source,
              bool is_staged) {
  uint groups = segments * matrix.groups;
  for (uint first = 0; first < groups; first += STAGED) {
    uint count = min(STAGED, groups - first);
    barrier();
    if (first == 0) load_table(type);
    if (TOKENS > 1)
      stage_operands(type, source, groups, first, count);
    else if (!is_staged)
      stage_source(type, source, first, count);
    barrier();
    for (uint record = THREAD / 32 * 4 + THREAD % 4; record < count; record += THREADS / 8) {
      Matrix part = matrix;
      uint segment = segments == 1 ? 0 : (first + record) / matrix.groups;
      if (segments == 1 || find_segment(segment, part)) {
        accumulate(type, part, first_row, first + record - segment * matrix.groups, record);
      }
    }
  }
}

// Thread ROWS * token + row gets that result. `width` is for the norm of a NORMED source.
float reduce(uint width) {
  const uint COUNT = SOURCE == NORMED ? SUMS : SUMS - 1;
  UNROLLED(i, COUNT) sums[i] = team_sum(sums[i], 4);
  barrier();
  if (THREAD % 4 == 0)
    UNROLLED(i, COUNT) spare[i * 64 + THREAD / 4] = floatBitsToUint(sums[i]);
  barrier();
  uint own = min(THREAD / 8, SUMS - 2);
  float total = 0, squares = 0;
  UNROLLED(i, 8) {
    total += uintBitsToFloat(spare[own * 64 + 8 * i + THREAD % 8]);
    if (SOURCE == NORMED) squares += uintBitsToFloat(spare[(SUMS - 1) * 64 + 8 * i]);
  }
  return SOURCE == NORMED ? total * inversesqrt(squares / width + EPSILON) : total;
}
