#version 460
// One output's candidates and guess. Each turn takes the best key, and reads its block again.
// Grid: one; outputs.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint logits, stride, block_size, block_count;
  Address selections, maxima, results;
};

#include "common.glsl"
#include "selections.glsl"
#include "best_logit.glsl"

shared ivec2 found[CANDIDATES];

int draw(uint count) {
  float peak = logit_of(found[0]), mass = 0, before = 0, total = 0;
  for (uint i = 0; i < count; ++i) mass += exp(logit_of(found[i]) - peak);
  uint kept = 0, drawn = 0;
  for (; kept < count; ++kept) {
    float x = logit_of(found[kept]) - peak;
    if (!(before < rule(TOP_P) * mass && x >= rule(LOG_MIN_P))) break;
    before += exp(x);
    total += exp(x / rule(TEMPERATURE));
  }
  before = 0;
  for (uint i = 0; i < kept; ++i) {
    float weight = exp((logit_of(found[i]) - peak) / rule(TEMPERATURE));
    if (weight > 0 && before <= rule(UNIFORM) * total) drawn = i;
    before += weight;
  }
  return found[drawn].y;
}

void main() {
  uint count = setting(WANTED), first = OUTPUT * RESULT;
  if (count == 0) return;  // it only pads the step
  ivec2 own = THREAD < block_count ? ivec2(Words2(maxima).at[OUTPUT * THREADS + THREAD]) : NO_KEY;
  for (uint turn = 0; turn < count; ++turn) {
    ivec2 best = best_of_all(own);
    if (THREAD == 0) found[turn] = best;
    if (turn + 1 == count) break;
    uint block = best.y / block_size, end = min((block + 1) * block_size, setting(LIMIT));
    ivec2 next = best_between(logits + OUTPUT * stride, block * block_size, end, best);
    if (THREAD == block) own = next;
  }
  barrier();
  if (THREAD < count) {
    Ints(results).at[first + FIRST_CANDIDATE + THREAD] = found[THREAD].y;
    Ints(results).at[first + FIRST_CANDIDATE + CANDIDATES + THREAD] = ordered(found[THREAD].x);
  }
  if (THREAD == 0) Ints(results).at[first] = draw(setting(TOP_K));
}
