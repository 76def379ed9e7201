#version 460
// variants: MATRICES
// Paged attention. All the query heads of a KV head share each read of it.
// Grid: blocks of a span's queries; KV heads in splits; spans.
#extension GL_EXT_shader_16bit_storage : require
#include "prelude.glsl"

CONSTANT(30) uint HEADS = 1;
CONSTANT(31) uint WANTED_QUERIES = 8;
CONSTANT(32) uint QUERY_STRIDE = 0;  // from one head to the next
CONSTANT(33) float SCALE = 1;        // of the scores, for powers of two
CONSTANT(34) bool SKIPS_FIRST = false;
CONSTANT(35) bool STORES = false;  // the workgroups that read new keys store them first

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint queries, keys, values, records, spans, page_tables, table_length, page_bytes, overflow;
  uint partials, weights, splits, shortest, longest, pass;
  Virtual pages;
  Address rope, gains;
};

// `spare` holds 64 dimensions of a page's keys or values as float16, or the scores.
const uint DIMENSIONS = 64, TILE_STRIDE = 36, SCORE_STRIDE = 68;
#define WIDEST_TEAM 64
#define SPARE_WORDS (PAGE_TOKENS * TILE_STRIDE)
#include "common.glsl"
#include "teams.glsl"
#include "codecs.glsl"
#include "heads.glsl"
#include "splits.glsl"

#ifdef MATRICES
const uint QUERIES = LARGER(WANTED_QUERIES, M);
#else
const uint QUERIES = WANTED_QUERIES;
#endif
const uint SHARING = HEADS / KV_HEADS, CHUNKS = (HEAD_SIZE + DIMENSIONS - 1) / DIMENSIONS;
const uint QUERY_LENGTH = 8 * CHUNKS + 1;
shared uvec4 own_queries[QUERIES * QUERY_LENGTH];
shared uint probabilities[QUERIES * TILE_STRIDE];
shared float factors[QUERIES], kept[QUERIES];  // for each query's new sums, and its earlier ones

Span span;
uint kv_head, split, first_query, query_count;

uint result_of(uint query) {
  query += first_query;
  return ((span.first_row + query / SHARING) * splits + split) * HEADS + kv_head * SHARING +
         query % SHARING;
}

void emit(uint query, uint dimension, float sum) {
  if (query >= query_count || dimension >= HEAD_SIZE) return;
  uint at = partials + result_of(query) * HEAD_SIZE + dimension;
  FLOAT(at) = sum * factors[query] + (pass > 0 ? FLOAT(at) * kept[query] : 0);
}

#include "attention_products.glsl"

void load_queries() {
  for (uint i = THREAD; i < QUERIES * QUERY_LENGTH; i += THREADS) own_queries[i] = uvec4(0);
  barrier();
  for (uint done = 0; done < query_count; done += THREADS / TEAM) {
    uint own = done + THREAD / TEAM, query = first_query + min(own, query_count - 1);
    uint row = span.first_row + query / SHARING, head = kv_head * SHARING + query % SHARING;
    Eight x = norm_and_rope(queries + row * STRIDE + head * QUERY_STRIDE, row, OF_QUERIES);
    if (KEY_ROTATED) x = rotate(x, false);
    if (own < query_count) own_queries[own * QUERY_LENGTH + MEMBER] = to_halves(x);
  }
}

// What lies past the sequence's end may be anything, even NaN.
void load_tile(Codec codec, Address head, uint chunk, uint tokens) {
  uvec4 words[2];
  UNROLLED(i, 2) {
    uint token = THREAD / 8 + 32 * i, run = 8 * chunk + THREAD % 8;
    words[i] = uvec4(0);
    if (token < tokens && run < TEAM) {
      words[i] = codec.kind == HALF ? Page4(head).at[token * TEAM + run]
                                    : to_halves(read_head(codec, head, token, run));
    }
  }
  barrier();
  UNROLLED(i, 2)
    UNROLLED(j, 4) spare[(THREAD / 8 + 32 * i) * TILE_STRIDE + THREAD % 8 * 4 + j] = words[i][j];
  barrier();
}

// A team for each query keeps its highest score, and each member its part of the total weight.
const uint SOFTMAX_TEAM = THREADS / QUERIES, PAIRS = PAGE_TOKENS / 2 / SOFTMAX_TEAM;
float peak = LOWEST, total = 0;

void softmax(uint first_key) {
  uint query = THREAD / SOFTMAX_TEAM, member = THREAD % SOFTMAX_TEAM;
  uint position = span.start + (first_query + min(query, query_count - 1)) / SHARING;
  vec2 scores[PAIRS];
  float highest = peak;
  UNROLLED(i, PAIRS)
    UNROLLED(j, 2) {
      uint at = 2 * (i * SOFTMAX_TEAM + member) + j, key = first_key + at;
      bool seen =
          key <= position && (key > 0 || !SKIPS_FIRST) && (WINDOW == 0 || key + WINDOW > position);
      scores[i][j] = seen ? uintBitsToFloat(spare[query * SCORE_STRIDE + at]) * SCALE : 2 * LOWEST;
      highest = max(highest, scores[i][j]);
    }
  highest = team_max(highest, SOFTMAX_TEAM);
  float factor = exp2(peak - highest);
  total *= factor;
  peak = highest;
  if (member == 0) factors[query] = factor;
  UNROLLED(i, PAIRS) {
    uint pair = packHalf2x16(exp2(scores[i] - highest));
    probabilities[query * TILE_STRIDE + i * SOFTMAX_TEAM + member] = pair;
    total += dot(unpackHalf2x16(pair), vec2(1));
  }
}

// Joins this pass's weights to those of the passes before it.
void finish_weights() {
  uint query = THREAD / SOFTMAX_TEAM;
  total = team_sum(total, SOFTMAX_TEAM);
  barrier();
  if (THREAD % SOFTMAX_TEAM == 0 && query < query_count) {
    uint at = weights + result_of(query);
    float earlier = pass > 0 ? FLOAT(at) : 2 * LOWEST, highest = max(earlier, peak);
    vec2 parts = exp2(vec2(earlier, peak) - highest);
    float whole = parts.x + parts.y * total;
    kept[query] = parts.x * inverse_or_zero(whole);
    factors[query] = parts.y * inverse_or_zero(whole);
    FLOAT(at) = whole == 0 ? LOWEST : highest + log2(whole);
  }
  barrier();
}

void main() {
  span = span_at(spans + gl_WorkGroupID.z * RECORD);
  kv_head = gl_WorkGroupID.y % KV_HEADS;
  split = gl_WorkGroupID.y / KV_HEADS;
  first_query = WORKGROUP * WANTED_QUERIES;
  uint size = split_length(span), first = first_seen(span.start) + (pass * splits + split) * size;
  if (first_query >= span.count * SHARING || first >= span.start + span.count) return;
  query_count = min(WANTED_QUERIES, span.count * SHARING - first_query);
  uint end = min(first + size, span.start + (first_query + query_count - 1) / SHARING + 1);
  if (STORES && end > span.start) {
    for (uint index = max(first, span.start); index < end; index += THREADS / TEAM) {
      uint own = index + THREAD / TEAM;
      store_head(span, gl_WorkGroupID.z, min(own, end - 1) - span.start, kv_head, own < end);
    }
    memoryBarrierBuffer();
  }
  load_queries();
  if (STORES) memoryBarrierBuffer();  // after its barrier, to see what the other threads stored
  clear_sums();
  for (uint key = max(first, first_seen(span.start + first_query / SHARING)); key < end;
       key += PAGE_TOKENS) {
    Address page = page_of(span, gl_WorkGroupID.z, key / PAGE_TOKENS);
    clear_scores();
    [[dont_unroll]] for (uint chunk = 0; chunk < CHUNKS; ++chunk) {
      load_tile(KEYS, keys_in(page, kv_head), chunk, end - key);
      add_scores(chunk);
    }
    barrier();
    store_scores();
    barrier();
    softmax(key);
    UNROLLED(chunk, CHUNKS) {
      load_tile(VALUES, values_in(page, kv_head), chunk, end - key);
      add_values(chunk);
    }
  }
  finish_weights();
  emit_sums();
}
