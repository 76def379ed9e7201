// A team is a power of two of neighbouring threads. The whole workgroup must make each call.
// Threads that leave a function by different returns may not meet again, so none does before one.
// Define WIDEST_TEAM first. A shader that wants `spare` for itself between calls defines its size.

#ifndef SPARE_WORDS
#define SPARE_WORDS (WIDEST_TEAM > SUBGROUP ? 4 * THREADS : 1)
#endif
shared uint spare[SPARE_WORDS];

// The value of thread THREAD ^ `distance`.
uvec4 exchange(uvec4 value, uint distance) {
  if (WIDEST_TEAM <= SUBGROUP || distance < SUBGROUP) return subgroupShuffleXor(value, distance);
  barrier();
  UNROLLED(i, 4) spare[THREADS * i + THREAD] = value[i];
  barrier();
  UNROLLED(i, 4) value[i] = spare[THREADS * i + (THREAD ^ distance)];
  return value;
}

vec4 exchange(vec4 value, uint distance) {
  return uintBitsToFloat(exchange(floatBitsToUint(value), distance));
}

#define EACH_DISTANCE(distance, team) \
  [[unroll]] for (uint distance = 1; distance < (team); distance *= 2)

vec4 team_sum(vec4 value, uint team) {
  EACH_DISTANCE(distance, team) value += exchange(value, distance);
  return value;
}

vec4 team_max(vec4 value, uint team) {
  EACH_DISTANCE(distance, team) value = max(value, exchange(value, distance));
  return value;
}

float team_sum(float value, uint team) { return team_sum(vec4(value), team).x; }
float team_max(float value, uint team) { return team_max(vec4(value), team).x; }

// The orthonormal Hadamard transform of a team's values.
Eight hadamard(Eight x, uint team) {
  x = Eight(x[0] + x[1], x[0] - x[1]);
  UNROLLED(i, 2) {
    vec4 four = x[i].yxwz + x[i] * vec4(1, -1, 1, -1);
    four = four.zwxy + four * vec4(1, 1, -1, -1);
    EACH_DISTANCE(distance, team) {
      four = exchange(four, distance) + ((THREAD & distance) == 0 ? four : -four);
    }
    x[i] = four;
  }
  return x * inversesqrt(8.0 * team);
}

// Value i changes its sign if bit i is set.
Eight negated(Eight x, uint bits) {
  UNROLLED(i, 2) {
    uvec4 signs = uvec4(bits >> 4 * i) << uvec4(31, 30, 29, 28) & 0x80000000u;
    x[i] = uintBitsToFloat(floatBitsToUint(x[i]) ^ signs);
  }
  return x;
}
