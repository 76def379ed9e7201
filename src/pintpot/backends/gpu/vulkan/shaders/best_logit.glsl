// A key is a logit as an ordered integer, and its id. Of equals, the lower id is better.

#define WIDEST_TEAM THREADS
#include "teams.glsl"

const ivec2 NO_KEY = ivec2(-0x7FFFFFFF - 1, 0x7FFFFFFF);

bool beats(ivec2 a, ivec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y); }
ivec2 better(ivec2 a, ivec2 b) { return beats(a, b) ? a : b; }
float logit_of(ivec2 key) { return intBitsToFloat(ordered(key.x)); }

// A NaN must win, to be seen. Bits are compared, as a driver may assume that there are no NaNs.
ivec2 key_of(uint row, uint id) {
  uint bits = WORD(row + id), size = bits & 0x7FFFFFFF;
  return ivec2(ordered(int(size == 0 ? 0 : size > 0x7F800000u ? 0x7F800000u : bits)), id);
}

ivec2 best_of_all(ivec2 key) {
  EACH_DISTANCE(distance, THREADS)
    key = better(key, ivec2(exchange(uvec4(key, 0, 0), distance).xy));
  return key;
}

// The best key below `ceiling`, among the ids from `first` to before `end`.
ivec2 best_between(uint row, uint first, uint end, ivec2 ceiling) {
  ivec2 best = NO_KEY;
  for (uint id = first + THREAD; id < end; id += THREADS) {
    ivec2 key = key_of(row, id);
    if (beats(ceiling, key)) best = better(best, key);
  }
  return best_of_all(best);
}

const ivec2 NO_CEILING = ivec2(0x7FFFFFFF, 0);
