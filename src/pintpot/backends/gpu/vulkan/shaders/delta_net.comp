#version 460
// Gated DeltaNet, token by token, with the state in registers. The consumer norms and gates it.
// Grid: slices of 32 values, in value heads; spans.
//
// A layer's part of a slot, in floats:
//
//     [slice][key / 32][thread][4]      the state before the journalled tokens
//     [slice][8][HEAD_SIZE + 36]        the journal: each token's key, deltas and decay
//     [TAPS - 1 + 8][channels]          the convolution's inputs, in a ring
//
// `layer` is the convolution, [tap][channel], then each value head's decay rate, bias and key head.
#include "prelude.glsl"

CONSTANT(30) uint KEY_HEADS = 1;
CONSTANT(31) uint VALUE_HEADS = 1;
CONSTANT(32) uint TAPS = 4;
CONSTANT(33) float EPSILON = 0;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint qkv, alphas, betas, stride, spans, records, results, slot_bytes;
  // A range of the tokens before a span's last eight. If it is empty, the last eight.
  uint first_token, end_token;
  Virtual slots;
  Address layer;
};

#define WIDEST_TEAM LARGER(HEAD_SIZE / 8, 8)
#include "common.glsl"
#include "teams.glsl"

const uint TEAM = HEAD_SIZE / 8, QUADS = HEAD_SIZE / 32, BATCH = 8;
const uint CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_SIZE, SLICES = VALUE_HEADS * QUADS;
const uint ENTRY = HEAD_SIZE + 36, RING = TAPS - 1 + SHORT_SPAN;
const uint JOURNALS = SLICES * 32 * HEAD_SIZE, RINGS = JOURNALS + SLICES * SHORT_SPAN * ENTRY;
#define LANE (THREAD % 8)
#define COLUMN (THREAD / 8)

shared vec4 queries_and_keys[BATCH * 2 * HEAD_SIZE / 4], batch_values[BATCH * 8];
shared vec2 rates[BATCH];  // the decay, and the strength of the update

Span span;
Address slot;
uint head, key_head;
vec4 state[QUADS];  // of one value, for keys 32 * i + 4 * LANE and on

// Of a query, a key or a value.
uint first_channel(uint part) {
  return part < 2 ? (part * KEY_HEADS + key_head) * HEAD_SIZE
                  : 2 * KEY_HEADS * HEAD_SIZE + head * HEAD_SIZE;
}

uint in_ring(int position, uint channel) {
  return (RINGS + uint(position + int(RING)) % RING * CHANNELS + channel) / 4;
}

// A negative token lies before the span.
vec4 input_at(int token, uint channel) {
  if (token >= 0)
    return Floats4(scratch).at[(qkv + (span.first_row + token) * stride + channel) / 4];
  return int(span.start) + token < 0 ? vec4(0)
                                     : Floats4(slot).at[in_ring(int(span.cursor) + token, channel)];
}

vec4 convolve(uint token, uint channel) {
  vec4 total = vec4(0);
  UNROLLED(tap, TAPS)
    total += input_at(int(token + tap + 1 - TAPS), channel) *
             Floats4(layer).at[(tap * CHANNELS + channel) / 4];
  return total * sigmoid(total);
}

// log(1 + small) would round away the slowest decays, which are the ones that add up.
float softplus(float x) {
  float small = exp(-abs(x));
  return max(x, 0) + (small < 0.01 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}

void load_batch(uint first, uint count) {
  uint token = THREAD / (2 * TEAM), channel = first_channel(THREAD / TEAM % 2) + THREAD % TEAM * 8;
  Eight x = ZEROS;
  if (token < count)
    x = Eight(convolve(first + token, channel), convolve(first + token, channel + 4));
  x *= inversesqrt(team_sum(dot8(x, x), TEAM) + EPSILON);
  barrier();
  if (token < count)
    UNROLLED(i, 2) queries_and_keys[2 * THREAD + i] = x[i];
  // From the far end, where threads are idle in decode.
  uint back = THREADS - 1 - THREAD;
  if (back < 8 * count)
    batch_values[back] =
        convolve(first + back / 8, first_channel(2) + WORKGROUP % QUADS * 32 + back % 8 * 4);
  if (THREAD - 128 < count) {
    uint at = (span.first_row + first + THREAD - 128) * stride + head, own = TAPS * CHANNELS + head;
    float decay = exp(Floats(layer).at[own] *
                      softplus(FLOAT(alphas + at) + Floats(layer).at[own + VALUE_HEADS]));
    rates[THREAD - 128] = vec2(decay, sigmoid(FLOAT(betas + at)));
  }
  barrier();
}

void store_state(Address to) {
  UNROLLED(i, QUADS) Floats4(to).at[(WORKGROUP * QUADS + i) * THREADS + THREAD] = state[i];
}

// This slice's part of each of its three heads. Slices that share a key head write the same.
void store_inputs(Address to, uint first, uint end, int shift) {
  for (uint i = THREAD; i < 24 * (end - first); i += THREADS) {
    uint channel = first_channel(i / 8 % 3) + WORKGROUP % QUADS * 32 + i % 8 * 4;
    int token = int(first + i / 24);
    Floats4(to).at[in_ring(token + shift, channel)] = input_at(token, channel);
  }
}

uint journal_entry(uint token) { return JOURNALS + (WORKGROUP * SHORT_SPAN + token) * ENTRY; }

void load_state(bool from_start) {
  UNROLLED(i, QUADS) {
    state[i] = from_start && span.start == 0
                   ? vec4(0)
                   : Floats4(slot).at[(WORKGROUP * QUADS + i) * THREADS + THREAD];
  }
  for (uint token = 0; from_start && token < span.journalled; ++token) {
    uint entry = journal_entry(token);
    float delta = Floats(slot).at[entry + HEAD_SIZE + COLUMN],
          decay = Floats(slot).at[entry + HEAD_SIZE + 32];
    UNROLLED(i, QUADS)
      state[i] = state[i] * decay + Floats4(slot).at[entry / 4 + 8 * i + LANE] * delta;
  }
}

void advance(uint token, uint in_batch, bool journals) {
  vec4 own_keys[QUADS], products = vec4(0);
  UNROLLED(i, QUADS) {
    uint at = in_batch * 4 * TEAM + 8 * i + LANE;
    vec4 query = queries_and_keys[at];
    own_keys[i] = queries_and_keys[at + 2 * TEAM];
    products.xyz += vec3(dot(state[i], own_keys[i]), dot(state[i], query), dot(own_keys[i], query));
  }
  products = team_sum(products, 8);
  float decay = rates[in_batch].x;
  float delta = rates[in_batch].y *
                (batch_values[8 * in_batch + COLUMN / 4][COLUMN % 4] - decay * products.x);
  UNROLLED(i, QUADS) state[i] = state[i] * decay + own_keys[i] * delta;
  float result = (decay * products.y + delta * products.z) * inversesqrt(float(HEAD_SIZE));
  if (LANE == 0)
    FLOAT(results + ((span.first_row + token) * SLICES + WORKGROUP) * 32 + COLUMN) = result;
  if (!journals) return;
  uint entry = journal_entry(in_batch);
  if (COLUMN == 0)
    UNROLLED(i, QUADS) Floats4(slot).at[entry / 4 + 8 * i + LANE] = own_keys[i];
  if (LANE == 0) Floats(slot).at[entry + HEAD_SIZE + COLUMN] = delta;
  if (THREAD == 0) Floats(slot).at[entry + HEAD_SIZE + 32] = decay;
}

void main() {
  span = span_at(spans + gl_WorkGroupID.y * RECORD);
  uint tail = span.count - min(span.count, SHORT_SPAN);
  bool is_tail = first_token == end_token;
  uint first = is_tail ? tail : first_token, end = is_tail ? span.count : min(end_token, tail);
  if (first >= end) return;
  slot = locate(slots, span.slot, slot_bytes);
  head = WORKGROUP / QUADS;
  key_head = uint(Floats(layer).at[TAPS * CHANNELS + 2 * VALUE_HEADS + head]);
  load_state(first == 0);
  if (is_tail) store_state(slot);
  for (uint batch = first; batch < end; batch += BATCH) {
    uint count = min(BATCH, end - batch);
    load_batch(batch, count);
    for (uint i = 0; i < count; ++i) advance(batch + i, i, is_tail);
    int snapshot = INT(records + (span.first_row + batch + count - 1) * RECORD + SNAPSHOT);
    if (snapshot >= 0) {
      Address to = locate(slots, max(snapshot, 0), slot_bytes);
      store_state(to);
      store_inputs(to, batch + count + 1 - TAPS, batch + count, -int(batch + count));
    }
  }
  // The ring is long enough that no slice writes what another has yet to read.
  if (is_tail)
    store_inputs(slot, max(first + 1, TAPS) - TAPS, end, int(span.cursor));
  else
    store_state(slot);
}
