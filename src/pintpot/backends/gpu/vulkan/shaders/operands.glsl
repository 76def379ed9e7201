// An operand is a product's input, rounded. Each 32 values make a record of uvec4s:
//
//     codes    two of int8, then the scale, the sums of each half, and the sum of squares
//     halves   four of float16, then the scale, two zeros, and the sum of squares
//
// Both lengths are odd, so neighbouring records lie in different banks of shared memory.

#define RECORD_LENGTH(codes) ((codes) ? 3u : 5u)

struct Encoded {
  uvec4 words, facts;
  bool has_words;
  uint place;  // of `words` in the record
};

// A team of four holds one group. Halves have a scale other than 1 only if `scaled`.
Encoded encode(Eight x, float squares, bool codes, bool rotated, bool scaled) {
  uint quarter = THREAD % 4;
  if (rotated) x = hadamard(negated(x, NEGATED >> 8 * quarter), 4);
  vec4 facts = vec4(1, 0, 0, 0);
  if (codes || scaled) {
    facts.w = team_sum(squares, 4);
    facts.x = team_max(largest(max(abs(x[0]), abs(x[1]))), 4) / 127;
    x *= inverse_or_zero(facts.x);
    if (floatBitsToUint(facts.w) << 1 > 0xFF000000u) facts.x = facts.w;  // a NaN must show
  }
  if (!codes) return Encoded(to_halves(x), floatBitsToUint(facts), true, quarter);
  x = Eight(round(x[0]), round(x[1]));
  float sum = facts.x * dot(x[0] + x[1], vec4(1));
  uvec4 own = uvec4(to_bytes(ivec4(x[0])), to_bytes(ivec4(x[1])), floatBitsToUint(sum), 0);
  uvec4 next = exchange(own, 1);
  facts.y = sum + uintBitsToFloat(next.z);
  facts.z = exchange(facts, 2).y;
  return Encoded(uvec4(own.xy, next.xy), floatBitsToUint(facts), quarter % 2 == 0, quarter / 2);
}
