// Attention's two products over one tile: queries by keys, and probabilities by values.

#ifdef MATRICES
// Each product has as many matrices, which the subgroups take in turn.
const uint SUBGROUPS = THREADS / SUBGROUP, ACROSS = 64 / N, ALL = QUERIES / M * ACROSS;
const uint EACH = (ALL + SUBGROUPS - 1) / SUBGROUPS;
#define EACH_MATRIX(i) \
  UNROLLED(i, EACH)    \
    if (i * SUBGROUPS + gl_SubgroupID < ALL)
#define QUERY_OF(i) ((i * SUBGROUPS + gl_SubgroupID) / ACROSS * M)
#define COLUMN_OF(i) ((i * SUBGROUPS + gl_SubgroupID) % ACROSS * N)
Sums own_scores[EACH], sums[CHUNKS * EACH];

void clear_sums() {
  UNROLLED(i, CHUNKS * EACH) sums[i] = Sums(0);
}
void clear_scores() {
  UNROLLED(i, EACH) own_scores[i] = Sums(0);
}

void add_scores(uint chunk) {
  EACH_MATRIX(i)
    UNROLLED(k, DIMENSIONS / K) {
      Left left;
      Right right;
      coopMatLoad(left, own_queries, QUERY_OF(i) * QUERY_LENGTH + 8 * chunk + k * K / 8,
                  QUERY_LENGTH, BY_ROWS);
      coopMatLoad(right, spare, COLUMN_OF(i) * TILE_STRIDE + k * K / 2, TILE_STRIDE, BY_COLUMNS);
      own_scores[i] = coopMatMulAdd(left, right, own_scores[i]);
    }
}

void store_scores() {
  EACH_MATRIX(i)
    coopMatStore(own_scores[i], spare, QUERY_OF(i) * SCORE_STRIDE + COLUMN_OF(i), SCORE_STRIDE,
                 BY_ROWS);
}

void add_values(uint chunk) {
  EACH_MATRIX(i) {
    Sums sum;
    coopMatLoad(sum, factors, QUERY_OF(i), 0, BY_COLUMNS);  // the same column, over and over
    sum *= sums[chunk * EACH + i];
    for (uint k = 0; k < PAGE_TOKENS; k += K) {
      Left left;
      Right right;
      coopMatLoad(left, probabilities, QUERY_OF(i) * TILE_STRIDE + k / 2, TILE_STRIDE, BY_ROWS);
      coopMatLoad(right, spare, k * TILE_STRIDE + COLUMN_OF(i) / 2, TILE_STRIDE, BY_ROWS);
      sum = coopMatMulAdd(left, right, sum);
    }
    sums[chunk * EACH + i] = sum;
  }
}

void emit_sums() {
  UNROLLED(chunk, CHUNKS) {
    UNROLLED(i, EACH) own_scores[i] = sums[chunk * EACH + i];
    store_scores();
    barrier();
    for (uint at = THREAD; at < QUERIES * DIMENSIONS; at += THREADS) {
      uint query = at / DIMENSIONS, dimension = at % DIMENSIONS;
      emit(query, chunk * DIMENSIONS + dimension,
           uintBitsToFloat(spare[query * SCORE_STRIDE + dimension]));
    }
    barrier();
  }
}
#else
// A thread has every eighth query, with two keys, and then with two dimensions of each chunk.
const uint EACH = QUERIES / 8;
#define QUERY_OF(i) (THREAD / 32 + 8 * i)
#define LANE (THREAD % 32)
#define FOUR_WORDS(array, at) uvec4(array[at], array[at + 1], array[at + 2], array[at + 3])
vec2 own_scores[EACH], sums[CHUNKS * EACH];

void clear_sums() {
  UNROLLED(i, CHUNKS * EACH) sums[i] = vec2(0);
}
void clear_scores() {
  UNROLLED(i, EACH) own_scores[i] = vec2(0);
}

void add_scores(uint chunk) {
  [[dont_unroll]] for (uint run = 0; run < 8; ++run) {
    uint at = LANE * TILE_STRIDE + 4 * run, later = at + 32 * TILE_STRIDE;
    Eight first = from_halves(FOUR_WORDS(spare, at)),
          second = from_halves(FOUR_WORDS(spare, later));
    UNROLLED(i, EACH) {
      Eight query = from_halves(own_queries[QUERY_OF(i) * QUERY_LENGTH + 8 * chunk + run]);
      own_scores[i] += vec2(dot8(query, first), dot8(query, second));
    }
  }
}

void store_scores() {
  UNROLLED(i, EACH)
    UNROLLED(j, 2)
      spare[QUERY_OF(i) * SCORE_STRIDE + 32 * j + LANE] = floatBitsToUint(own_scores[i][j]);
}

void add_values(uint chunk) {
  UNROLLED(i, EACH) sums[chunk * EACH + i] *= factors[QUERY_OF(i)];
  [[dont_unroll]] for (uint key = 0; key < PAGE_TOKENS; key += 4) {
    mat4x2 pairs;
    UNROLLED(j, 4) pairs[j] = unpackHalf2x16(spare[(key + j) * TILE_STRIDE + LANE]);
    UNROLLED(i, EACH) {
      uint at = QUERY_OF(i) * TILE_STRIDE + key / 2;
      sums[chunk * EACH + i] +=
          pairs * from_halves(uvec2(probabilities[at], probabilities[at + 1]));
    }
  }
}

void emit_sums() {
  UNROLLED(chunk, CHUNKS)
    UNROLLED(i, EACH)
      UNROLLED(j, 2) {
        emit(QUERY_OF(i), chunk * DIMENSIONS + 2 * LANE + j, sums[chunk * EACH + i][j]);
      }
}
#endif
