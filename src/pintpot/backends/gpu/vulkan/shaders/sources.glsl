// A product's input. Norms and activations are applied as it is read, so they need no dispatch.

const uint PLAIN = 0;
const uint NORMED = 1;       // x * gains, to be divided by the row's root mean square
const uint GATED = 2;        // the gated linear unit of x and `other`
const uint HEAD_NORMED = 3;  // the norm of each head of x, times silu(`other`)

CONSTANT(15) uint SOURCE = PLAIN;
CONSTANT(17) float EPSILON = 0;
CONSTANT(18) uint NEGATED = 0;  // the signs of TurboQuant's rotation

// As in `ops.Glu`.
CONSTANT(13) float SLOPE = 1;
CONSTANT(14) float CUBIC = 0;
CONSTANT(16) float LIMIT = 0;  // 0 for none
CONSTANT(19) float OFFSET = 0;

vec4 glu(vec4 gate, vec4 up) {
  if (LIMIT > 0) {
    gate = min(gate, LIMIT);
    up = clamp(up, -LIMIT, LIMIT);
  }
  return gate * sigmoid(gate * (CUBIC == 0 ? vec4(SLOPE) : SLOPE + CUBIC * gate * gate)) *
         (up + OFFSET);
}

struct Source {
  uint kind, x, other;
  Address gains;
};

// `squares` is of the values as they were stored.
Eight read_source(Source source, uint column, out float squares) {
  Eight x = load_eight(scratch, source.x + column);
  squares = dot8(x, x);
  if (source.kind == PLAIN) return x;
  if (source.kind == NORMED) return matrixCompMult(x, load_eight(source.gains, column));
  Eight other = load_eight(scratch, source.other + column);
  if (source.kind == GATED) return Eight(glu(x[0], other[0]), glu(x[1], other[1]));
  x *= inversesqrt(team_sum(squares, HEAD_SIZE / 8) / HEAD_SIZE + EPSILON);
  return matrixCompMult(matrixCompMult(x, load_eight(source.gains, column % HEAD_SIZE)),
                        silu(other));
}

// What a NORMED source has yet to be multiplied by. It needs the widest team.
float norm_factor(uint x, uint width) {
  float squares = 0;
  for (uint column = 8 * THREAD; column < width; column += 8 * THREADS) {
    Eight values = load_eight(scratch, x + column);
    squares += dot8(values, values);
  }
  return inversesqrt(team_sum(squares, THREADS) / width + EPSILON);
}
