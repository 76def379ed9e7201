// Norms and turns queries and keys, and stores keys and values in their pages.

CONSTANT(20) uint KV_HEADS = 1;
CONSTANT(21) bool NORMS = false;
CONSTANT(22) float EPSILON = 0;
CONSTANT(23) float MAGNITUDE = 1;
CONSTANT(24) uint STRIDE = 0;  // of the queries, keys and values
CONSTANT(25) uint TURNED = 0;  // the rope leaves the dimensions from here on as they are
CONSTANT(26) bool NORMS_VALUES = false;
CONSTANT(27) uint RING_PAGES = 0;  // above 0, `pages` is a ring in slot 0: see `ops.Attention`

// `gains` has the queries', the keys' and the values'.
const uint OF_QUERIES = 0, OF_KEYS = HEAD_SIZE, OF_VALUES = 2 * HEAD_SIZE;

float head_norm(Eight x) { return inversesqrt(team_sum(dot8(x, x), TEAM) / HEAD_SIZE + EPSILON); }

// `rope` has each dimension's partner, its axis, and its turn in 2^-64 of a circle.
Eight turn(Eight x, uint head, uint row, uint first_gain, float scale) {
  uvec4 positions = Words4(scratch).at[(records + row * RECORD) / 4];
  UNROLLED(i, 8) {
    uvec4 entry = Words4(rope).at[8 * MEMBER + i];
    uint position = entry.y == 0   ? positions.x
                    : entry.y == 1 ? positions.y
                                   : positions.z,
         high, low;
    // Whole circles overflow away, so the angle is as exact at a million as at 1.
    umulExtended(position, entry.z, high, low);
    float angle = float(int(high + position * entry.w)) * (6.283185307179586 / 4294967296.0);
    float other =
        FLOAT(head + entry.x) * (NORMS ? scale * Floats(gains).at[first_gain + entry.x] : 1);
    if (entry.x != 8 * MEMBER + i)
      x[i / 4][i % 4] = (x[i / 4][i % 4] * cos(angle) + other * sin(angle)) * MAGNITUDE;
  }
  return x;
}

Eight norm_and_rope(uint head, uint row, uint first_gain) {
  Eight x = load_eight(scratch, head + 8 * MEMBER);
  float scale = 1;
  if (NORMS) {
    scale = head_norm(x);
    x = matrixCompMult(x, load_eight(gains, first_gain + 8 * MEMBER)) * scale;
  }
  if (8 * MEMBER < TURNED) x = turn(x, head, row, first_gain, scale);
  return x;
}

Address keys_in(Address page, uint head) { return plus(page, head * head_bytes(KEYS)); }
Address values_in(Address page, uint head) {
  return plus(keys_in(page, KV_HEADS), head * head_bytes(VALUES));
}

// One of the pages of the span with that number. In a window's ring, a long span would overwrite
// what its first rows need, so its pages after the first lie in the scratch space.
Address page_of(Span span, uint number, uint page) {
  if (RING_PAGES == 0)
    return locate(pages, WORD(page_tables + number * table_length + page), page_bytes);
  uint bytes = KV_HEADS * (head_bytes(KEYS) + head_bytes(VALUES)), own = span.start / PAGE_TOKENS;
  if (span.count > SHORT_SPAN && page > own) {
    return plus(scratch,
                4 * overflow + (span.first_row / PAGE_TOKENS + number + page - own - 1) * bytes);
  }
  return plus(locate(pages, span.slot, page_bytes), page % LARGER(RING_PAGES, 1) * bytes);
}

// One head for each team. Even if it is not `wanted`, the token must be one of the span's.
void store_head(Span span, uint number, uint token, uint head, bool wanted) {
  uint row = span.first_row + token, index = span.start + token,
       at = row * STRIDE + head * HEAD_SIZE;
  Address page = page_of(span, number, index / PAGE_TOKENS);
  Eight value = load_eight(scratch, values + at + 8 * MEMBER);
  if (NORMS_VALUES)
    value = matrixCompMult(value, load_eight(gains, OF_VALUES + 8 * MEMBER)) * head_norm(value);
  write_head(KEYS, keys_in(page, head), index % PAGE_TOKENS, norm_and_rope(keys + at, row, OF_KEYS),
             wanted);
  write_head(VALUES, values_in(page, head), index % PAGE_TOKENS, value, wanted);
}
