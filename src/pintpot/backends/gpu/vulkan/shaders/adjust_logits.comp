#version 460
// Biases and penalties, in place. Grid: blocks of listed tokens; outputs.
// A token may be listed many times. Its first entry counts the others, and alone changes it.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint logits, stride;
  Address selections, results;
};

#include "common.glsl"
#include "selections.glsl"

shared int tokens[MAX_LISTED];

void main() {
  uint biases = setting(BIASES), entries = biases + setting(WINDOW),
       own = WORKGROUP * THREADS + THREAD;
  if (WORKGROUP * THREADS >= entries) return;
  for (uint i = THREAD; i < entries; i += THREADS) {
    int token =
        Ints(selections).at[i < biases ? setting(BIASED) + i : setting(RECENT) + i - biases];
    tokens[i] = token < 0 ? Ints(results).at[OUTPUT * RESULT] : token;
  }
  barrier();
  if (own >= entries) return;
  uint times = 0;
  for (uint i = 0; i < entries; ++i) {
    if (tokens[i] != tokens[own]) continue;
    if (i < own) return;
    times += uint(i >= biases);
  }
  uint at = logits + OUTPUT * stride + tokens[own];
  uint bias = own < biases ? Words(selections).at[setting(BIASED) + biases + own] : 0;
  precise float x = FLOAT(at) + uintBitsToFloat(bias);
  if (times > 0)
    x = x * rule(x > 0 ? INVERSE_REPEAT : REPEAT) - times * rule(FREQUENCY) - rule(PRESENCE);
  WORD(at) = bias == MINUS_INFINITY ? bias : floatBitsToUint(x);
}
