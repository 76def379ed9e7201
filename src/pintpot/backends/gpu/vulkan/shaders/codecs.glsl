// The KV codecs, which round as `reference/codecs.py` does. A team of HEAD_SIZE / 8 holds a head.
//
// One head's keys, or its values, in a page:
//
//     [token][value]   the low 16, 8, 4 or 2 bits of each code
//     [token][value]   one more bit, for codes of 5 or 3
//     [token][group]   float16 scales, for integer codes

const uint HALF = 0, BFLOAT = 1, E4M3 = 2, BLOCK = 3, TURBO = 4;

struct Codec {
  uint kind, bits;
  bool rotated;
  uvec2 levels;  // a byte for each positive one; a code is its sign, then its level's number
  float reach;
};

#define CODEC(name, id)                         \
  CONSTANT(id) uint name##_KIND = 0;            \
  CONSTANT(id + 1) uint name##_BITS = 16;       \
  CONSTANT(id + 2) bool name##_ROTATED = false; \
  CONSTANT(id + 3) uint name##_LEVELS_0 = 0;    \
  CONSTANT(id + 4) uint name##_LEVELS_1 = 0;    \
  CONSTANT(id + 5) float name##_REACH = 0;
CODEC(KEY, 80)
CODEC(VALUE, 90)
#define KEYS Codec(KEY_KIND, KEY_BITS, KEY_ROTATED, uvec2(KEY_LEVELS_0, KEY_LEVELS_1), KEY_REACH)
#define VALUES \
  Codec(VALUE_KIND, VALUE_BITS, VALUE_ROTATED, uvec2(VALUE_LEVELS_0, VALUE_LEVELS_1), VALUE_REACH)

const uint TEAM = HEAD_SIZE / 8;
const float TURBO_UNIT = 1.0 / 128;
#define MEMBER (THREAD % TEAM)

// Attention reads what its own workgroup has just stored.
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Page4 { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) coherent buffer Page2 { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Page { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 2) coherent buffer Page16 {
  uint16_t at[];
};

uint scaled_together(Codec codec) {
  return codec.kind == BLOCK ? 32 : HEAD_SIZE % 128 == 0 ? 128 : 64;
}
uint plane_bytes(uint bits) { return PAGE_TOKENS * TEAM * bits; }

uint head_bytes(Codec codec) {
  return plane_bytes(codec.bits) +
         (codec.kind < BLOCK ? 0 : 2 * PAGE_TOKENS * HEAD_SIZE / scaled_together(codec));
}

// `kv_codecs.SIGNS`, lowest word first.
const uint SIGNS[8] = {0x46A6A57Du, 0x5EACA5EDu, 0x3BF146FCu, 0x09773568u,
                       0x950A4F92u, 0xDDDC6325u, 0x929A1F42u, 0x9AC05627u};

Eight rotate(Eight x, bool back) {
  uint signs = SIGNS[MEMBER / 4 % 8] >> MEMBER % 4 * 8;
  x = hadamard(back ? x : negated(x, signs), min(TEAM, 32));
  return back ? negated(x, signs) : x;
}

vec4 levels_of(Codec codec, uvec4 codes) {
  uvec4 index = codes & (1u << (codec.bits - 1)) - 1;
  uvec4 words = mix(uvec4(codec.levels.x), uvec4(codec.levels.y), greaterThan(index, uvec4(3)));
  vec4 level = vec4(words >> index % 4 * 8 & 255);
  return uintBitsToFloat(floatBitsToUint(level) | codes >> (codec.bits - 1) << 31);
}

uvec4 nearest_levels(Codec codec, vec4 x) {
  uvec4 codes = uvec4(lessThan(x, vec4(0))) << (codec.bits - 1);
  UNROLLED(i, 7) {
    vec4 pair = levels_of(codec, uvec4(i, i + 1, 0, 0));
    if (i + 1 < 1u << (codec.bits - 1))
      codes += uvec4(greaterThanEqual(abs(x), vec4(pair.x + pair.y) / 2));
  }
  return codes;
}

// By hand, because a GPU's own conversion may round towards zero.
uvec4 shifted_to_nearest(vec4 x, uint shift) {
  uvec4 bits = floatBitsToUint(x);
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

vec4 nearest_halves(vec4 x) {
  return uintBitsToFloat(shifted_to_nearest(within(x, 65504), 13) << 13);
}
uint half_bits(float x) { return to_halves(nearest_halves(vec4(x))).x & 65535; }
float half_value(uint bits) { return unpackHalf2x16(bits).x; }

// The scale of a group of 64 loses its last seven bits.
uint coarse(uint bits, uint rounding) { return min((bits + rounding) >> 7, 0xF7) << 7; }

uvec4 fp8_codes(vec4 x) {
  vec4 size = min(abs(x), 448);
  uvec4 codes = mix(shifted_to_nearest(size, 20) - 120 * 8, uvec4(roundEven(size * 512)),
                    lessThan(size, vec4(1.0 / 64)));
  return codes | uvec4(lessThan(x, vec4(0))) << 7;
}

// Returns the scale's bits.
uint integer_codes(Codec codec, Eight x, out uvec4 codes[2]) {
  uint group = scaled_together(codec), kept;
  if (codec.levels.x != 0) {
    float squares = team_sum(dot8(x, x), group / 8),
          spacing = sqrt(squares / group) * codec.reach / 127;
    UNROLLED(i, 2) codes[i] = nearest_levels(codec, x[i] * inverse_or_zero(spacing));
    Eight levels = Eight(levels_of(codec, codes[0]), levels_of(codec, codes[1]));
    float scale = sqrt(squares / team_sum(dot8(levels, levels), group / 8));  // keeps the length
    kept = half_bits(scale / TURBO_UNIT);
    if (group != 64) return kept;
    kept = coarse(kept, 64);
    spacing *= inverse_or_zero(scale) * half_value(kept) * TURBO_UNIT;
    UNROLLED(i, 2) codes[i] = nearest_levels(codec, x[i] * inverse_or_zero(spacing));
    return kept;
  }
  vec2 ends =
      team_max(vec4(largest(max(x[0], x[1])), largest(-min(x[0], x[1])), 0, 0), group / 8).xy;
  float top = (1 << (codec.bits - 1)) - 1;
  float scale = codec.bits == 8 ? max(ends.x, ends.y) / top
                                : (ends.x > ends.y ? -ends.x : ends.y) / (top + 1);
  kept = half_bits(codec.kind == TURBO ? scale / TURBO_UNIT : scale);
  if (group == 64) {
    kept = coarse(kept, 127);
    scale = max(scale, half_value(kept) * TURBO_UNIT);
  }
  UNROLLED(i, 2) codes[i] = uvec4(ivec4(min(roundEven(x[i] * inverse_or_zero(scale)), top)));
  return kept;
}

uint pack(uvec4 codes, uint bits) {
  codes = (codes & (1u << bits) - 1) << bits * uvec4(0, 1, 2, 3);
  return codes.x | codes.y | codes.z | codes.w;
}

uvec4 spread(uint word, uint bits) {
  return uvec4(word) >> bits * uvec4(0, 1, 2, 3) & (1u << bits) - 1;
}

void write_head(Codec codec, Address head, uint token, Eight x, bool wanted) {
  uint at = token * TEAM + MEMBER, low = codec.bits & ~1u, scale = 0;
  if (codec.rotated) x = rotate(x, false);
  if (low == 16) {
    uvec4 words = to_halves(Eight(nearest_halves(x[0]), nearest_halves(x[1])));
    if (codec.kind == BFLOAT) {
      uvec4 a = shifted_to_nearest(within(x[0], 65280), 16),
            b = shifted_to_nearest(within(x[1], 65280), 16);
      words = uvec4(a.xz, b.xz) | uvec4(a.yw, b.yw) << 16;
    }
    if (wanted) Page4(head).at[at] = words;
    return;
  }
  uvec4 codes[2];
  if (codec.kind == E4M3)
    UNROLLED(i, 2) codes[i] = fp8_codes(x[i]);
  else
    scale = integer_codes(codec, x, codes);
  uvec2 words = uvec2(pack(codes[0], low), pack(codes[1], low));
  uint high = pack(codes[0] >> low, 1) | pack(codes[1] >> low, 1) << 4;
  if (codec.bits > low) high |= exchange(uvec4(high), 1).x << 8;
  if (wanted) {
    if (low == 8) Page2(head).at[at] = words;
    if (low == 4) Page(head).at[at] = words.x | words.y << 16;
    if (low == 2) Page16(head).at[at] = uint16_t(words.x | words.y << 8);
    if (codec.bits > low && at % 2 == 0)
      Page16(head).at[(plane_bytes(low) + at) / 2] = uint16_t(high);
    uint sharing = scaled_together(codec) / 8;
    if (codec.kind >= BLOCK && at % sharing == 0)
      Page16(head).at[plane_bytes(codec.bits) / 2 + at / sharing] = uint16_t(scale);
  }
}

// Values 8 * `run` and on, still rotated.
Eight read_head(Codec codec, Address head, uint token, uint run) {
  uint at = token * TEAM + run, low = codec.bits & ~1u;
  if (low == 16) {
    uvec4 words = Page4(head).at[at];
    return codec.kind == HALF ? from_halves(words)
                              : Eight(from_bfloats(words.xy), from_bfloats(words.zw));
  }
  uvec2 words = low == 8 ? Page2(head).at[at]
                         : uvec2(low == 4 ? Page(head).at[at] : uint(Page16(head).at[at])) >>
                               uvec2(0, 4 * low);
  if (codec.kind == E4M3) return Eight(from_fp8(words.x), from_fp8(words.y));
  uint high =
      codec.bits > low ? uint(Page16(head).at[(plane_bytes(low) + at) / 2]) >> at % 2 * 8 : 0;
  Eight x;
  UNROLLED(i, 2) {
    uvec4 codes = spread(words[i], low) | spread(high >> 4 * i, 1) << low;
    x[i] = codec.levels.x != 0 ? levels_of(codec, codes)
                               : vec4(bitfieldExtract(ivec4(codes), 0, int(codec.bits)));
  }
  float scale = half_value(
      uint(Page16(head).at[plane_bytes(codec.bits) / 2 + at / (scaled_together(codec) / 8)]));
  return x * (codec.kind == TURBO ? scale * TURBO_UNIT : scale);
}
