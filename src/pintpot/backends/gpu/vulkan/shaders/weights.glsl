// Each type of weight, from the tiles of `weight_layout.py` to int8 codes or to floats.

// In the order of `weights.TYPES`, which also packs a type's sizes into the bits above these.
const uint F32 = 0, F16 = 1, BF16 = 2, FP8 = 3;
const uint Q8_0 = 4, Q4_0 = 5, Q5_0 = 6, Q3_K = 7, Q6_K = 8;
const uint Q4_1 = 9, Q5_1 = 10, Q2_K = 11, Q4_K = 12, Q5_K = 13;  // with offsets
const uint IQ4_NL = 14, IQ4_XS = 15, MXFP4 = 16, NVFP4 = 17, TQ3_1S = 18, TQ4_1S = 19;  // levels
const uint IQ3_S = 20, IQ3_XXS = 21, IQ2_XXS = 22;  // the last whose tables go in shared memory
const uint IQ2_XS = 23, IQ2_S = 24, IQ1_S = 25, IQ1_M = 26, Q2_0 = 27;

uint name_of(uint type) { return type & 31; }
bool is_float(uint type) { return name_of(type) <= FP8; }
bool is_rotated(uint type) { return name_of(type) == TQ3_1S || name_of(type) == TQ4_1S; }
bool has_offset(uint type) { return name_of(type) >= Q4_1 && name_of(type) <= Q5_K; }
uint table_of(uint type) { return (type >> 21) * 256; }

CONSTANT(10) uint TABLE_WORDS = 1;
CONSTANT(11) float TQ3_UNIT = 0;
CONSTANT(12) float TQ4_UNIT = 0;
shared uint table[TABLE_WORDS];

const uint EACH_BYTE = 0x01010101u, TOPS = 0x80808080u;

struct Matrix {
  Address at;
  uint height, groups;  // of 32 weights, in a row
  Address scales;       // those kept apart from the weights, if `block.x`
  uvec2 block;          // the rows and groups that share one of them
};

Matrix in_stack(Address at, uint expert, uint height, uint groups, Address scales, uvec2 block) {
  uint count = block.x == 0 ? 0 : cdiv(height, block.x) * cdiv(groups, block.y);
  return Matrix(at, height, groups, plus(scales, 4 * expert * count), block);
}

// 32 weights, each of which is code * scale + offset. Each half has its own scale and offset.
struct Group {
  uint codes[8];  // or for a float type, the first is the group's number in its matrix
  vec2 scales, offsets;
};

// Needs a barrier on either side.
void load_table(uint type) {
  if (name_of(type) < IQ4_NL || name_of(type) > IQ2_XXS) return;
  table[THREAD] = Words(codebooks).at[table_of(type) + THREAD];
  if (name_of(type) == IQ3_S || name_of(type) == IQ2_XXS) {
    table[THREADS + THREAD] = Words(codebooks).at[table_of(type) + THREADS + THREAD];
  }
}

float half_at(uint bits, uint index) { return unpackHalf2x16(bits)[index]; }
float number(uint bits, int first, int count) { return float(bitfieldExtract(bits, first, count)); }

// `count` bits of the codes of four weights, at bit `to` of each byte.
uint in_lanes(uint words[8], uint first, uint count, uint four, uint to) {
  uint word = words[first + four * count / 8], from = four * count % 8;
  return (from > to ? word >> (from - to) : word << (to - from)) & EACH_BYTE * ((1u << count) - 1)
                                                                       << to;
}

uint plain_bits(uint name) {
  if (name == Q2_K || name == Q2_0) return 2;
  if (name == Q3_K) return 3;
  if (name == Q4_0 || name == Q4_1 || name == Q4_K) return 4;
  return name == Q6_K ? 6 : 5;
}

// A code centred on zero goes to the top of its byte, where one flip makes it signed.
void plain_codes(uint type, uint words[8], out uint codes[8]) {
  uint bits = plain_bits(name_of(type)), low = bits >= 4 ? 4 : 2;
  bool centred = !has_offset(type) && name_of(type) != Q2_0;
  uint to = centred ? 8 - bits : 0;
  UNROLLED(i, 8) {
    uint code = in_lanes(words, 0, low, i, to);
    if (bits > low) code |= in_lanes(words, low, bits - low, i, to + low);
    codes[i] = centred                 ? code ^ TOPS
               : name_of(type) == Q2_0 ? ((code | TOPS) - EACH_BYTE) ^ TOPS
                                       : code;
  }
}

// The table gives the levels of both nibbles of a byte.
void level_codes(uint name, uint words[8], out uint codes[8]) {
  if (name == TQ3_1S) {  // its last eight indices lie in the top bits of the other nibbles
    words[3] = (words[0] >> 3 & 0x11111111u) | (words[1] >> 2 & 0x22222222u) |
               (words[2] >> 1 & 0x44444444u);
  }
  UNROLLED(i, 8) {
    uint pair = words[i / 2] >> 16 * (i % 2);
    codes[i] = table[pair & 255] | table[pair >> 8 & 255] << 16;
  }
}

// Each eighth sign is implied by the other seven, and a spare bit takes its place.
uint with_parity(uint word, out uint spare_bits) {
  uint signs = word & 0x55FFFFFFu, parity = signs ^ signs >> 16, bits = word >> 25 & 0x55;
  parity ^= parity >> 8;
  bits = (bits | bits >> 1) & 0x33;
  spare_bits = (bits | bits >> 2) & 15;
  return signs | ((parity ^ parity << 1) & 0xAA) << 24;
}

// Some types keep their small scales among their signs: `meta` then becomes those.
void codebook_codes(uint type, uint words[8], inout uint meta, out uint codes[8]) {
  uint name = name_of(type), high = meta, signs = name <= IQ3_XXS ? words[2] : words[1];
  if (name == IQ3_XXS || name == IQ2_XXS) signs = with_parity(signs, meta);
  if (name == IQ2_XS) signs = with_parity(signs, high);
  UNROLLED(i, 4) {
    uvec2 entry;
    uint index = words[0] >> 8 * i & 255;
    if (name <= IQ3_XXS) {
      uvec2 pair = uvec2(words[i / 2] >> 16 * (i % 2)) >> uvec2(0, 8) & 255;
      if (name == IQ3_S) pair |= uvec2(high) << uvec2(8 - 2 * i, 7 - 2 * i) & 256;
      entry = uvec2(table[pair.x], table[pair.y]);
    } else if (name == IQ2_XXS) {
      entry = uvec2(table[2 * index], table[2 * index + 1]);
    } else {
      index |= name == IQ2_S    ? high >> 2 * i & 0x300
               : name == IQ2_XS ? high << (8 - i) & 0x100
                                : (high >> (name == IQ1_S ? 3 : 4) * i & 7) << 8;
      entry = Words2(codebooks).at[table_of(type) / 2 + index];
    }
    if (name >= IQ1_S) {  // entries are nudged up by one, and some groups want down
      uint down = (high >> (name == IQ1_S ? 15 : 4 * i + 3) & 1) * 0x02020202u;
      entry = ((entry ^ TOPS) - down) ^ TOPS;
    } else {  // no entry is 0, so negating carries nothing between bytes
      uvec2 negative = uvec2(signs) >> uvec2(2 * i, 2 * i + 1) & EACH_BYTE;
      entry = (entry ^ ((negative << 8) - negative)) + negative;
    }
    codes[2 * i] = entry.x;
    codes[2 * i + 1] = entry.y;
  }
}

vec2 numbers(uint bits, int first, int second, int count) {
  return vec2(number(bits, first, count), number(bits, second, count));
}

vec2 scales_of(uint name, uint small, uint head) {
  float unit = half_at(head, 0);
  if (name == Q4_0 || name == Q5_0) return vec2(unit / (name == Q4_0 ? 16 : 8));
  if (name == Q2_K) return unit * numbers(small, 0, 8, 4);
  if (name == Q3_K) return unit / 32 * (numbers(small, 0, 6, 6) - 32);
  if (name == Q4_K || name == Q5_K) return vec2(unit * number(small, 0, 6));
  if (name == Q6_K) return unit / 4 * (numbers(small ^ 0x8080, 0, 8, 8) - 128);
  if (name == IQ4_XS) return vec2(unit * (number(small, 0, 6) - 32));
  if (name == MXFP4) return vec2(uintBitsToFloat((max(small, 1) - 1) << 23));
  if (name == NVFP4) {  // unsigned, and NaN counts as 0
    vec2 scales = from_fp8(small & 0x7F7F).xy;
    return mix(scales / 2, vec2(0), greaterThan(scales, vec2(448)));
  }
  if (name == TQ3_1S || name == TQ4_1S)
    return unpackHalf2x16(head) * (name == TQ3_1S ? TQ3_UNIT : TQ4_UNIT);
  if (name == IQ3_S) return vec2(unit * (number(small, 8, 4) * 2 + 1));
  if (name == IQ3_XXS) return vec2(unit * (number(small, 0, 4) * 0.5 + 0.25));
  if (name == IQ2_XXS) return vec2(unit * (number(small, 0, 4) * 0.25 + 0.125));
  if (name == IQ2_XS || name == IQ2_S) return unit * (numbers(small, 0, 4, 4) * 0.25 + 0.125);
  if (name == IQ1_S) return vec2(unit * (number(small, 12, 3) * 0.25 + 0.125));
  if (name == IQ1_M) return unit * (numbers(small, 16, 19, 3) * 0.25 + 0.125);
  return vec2(unit);
}

vec2 offsets_of(uint name, uint small, uint head) {
  float unit = half_at(head, 1);
  if (name == Q2_K) return -unit * numbers(small, 4, 12, 4);
  return vec2(name >= Q4_K ? -unit * number(small, 6, 6) : unit);
}

uint bits_at(Address matrix, uint word, uint index, uint count) {
  uint bits = Words(matrix).at[word + index * count / 32];
  return count == 32 ? bits : bitfieldExtract(bits, int(index * count % 32), int(count));
}

// The 64 groups of a tile are in the order [half of the row][row][group of that half].
Group unpack(uint type, Matrix matrix, uint row, uint group) {
  Group result = Group(uint[8](row * matrix.groups + group, 0, 0, 0, 0, 0, 0, 0), vec2(1), vec2(0));
  if (!is_float(type)) {
    uint name = name_of(type), count = type >> 5 & 15, meta_bits = type >> 9 & 63,
         head_bits = type >> 15 & 63;
    uint tile = row / 8 * cdiv(matrix.groups, 8) + group / 8,
         lane = (group & 4) * 8 + row % 8 * 4 + group % 4;
    uint at = tile * (64 * count + 2 * meta_bits + head_bits / 4), words[8], meta = 0;
    UNROLLED(i, 8) words[i] = i < count ? Words(matrix.at).at[at + 64 * i + lane] : 0;
    at += 64 * count;
    UNROLLED(i, 5) {
      uint piece = 32 >> i, before = meta_bits & -(2 * piece);
      if ((meta_bits & piece) != 0)
        meta |= bits_at(matrix.at, at + 2 * before, lane, piece) << before;
    }
    uint head = head_bits == 0 ? meta : bits_at(matrix.at, at + 2 * meta_bits, row % 8, head_bits);
    if (name == Q2_0) head = bits_at(matrix.at, at, lane / 2, 16);  // two groups have a byte each
    if (name == Q8_0)
      result.codes = words;
    else if (name <= Q5_K || name == Q2_0)
      plain_codes(type, words, result.codes);
    else if (name <= TQ4_1S)
      level_codes(name, words, result.codes);
    else
      codebook_codes(type, words, meta, result.codes);
    result.scales = scales_of(name, meta, head);
    if (has_offset(type)) result.offsets = offsets_of(name, meta, head);
  }
  if (matrix.block.x != 0) {
    uint index =
        row / matrix.block.x * cdiv(matrix.groups, matrix.block.y) + group / matrix.block.y;
    result.scales *= Floats(matrix.scales).at[index];
  }
  return result;
}

// One of a group's four runs of eight weights.
Eight weights_of(uint type, Matrix matrix, Group group, uint quarter) {
  uint name = name_of(type), run = 4 * group.codes[0] + quarter;
  float scale = group.scales[quarter / 2];
  if (name == F32) return load_eight(matrix.at, 8 * run) * scale;
  if (name == FP8) {
    uvec2 words = Words2(matrix.at).at[run];
    return Eight(from_fp8(words.x), from_fp8(words.y)) * scale;
  }
  if (name == F16) return from_halves(Words4(matrix.at).at[run]) * scale;
  if (name == BF16) {
    uvec4 words = Words4(matrix.at).at[run];
    return Eight(from_bfloats(words.xy), from_bfloats(words.zw)) * scale;
  }
  uvec2 codes = uvec2(group.codes[2 * quarter], group.codes[2 * quarter + 1]) ^ TOPS;
  Eight fractions = Eight(unpackUnorm4x8(codes.x), unpackUnorm4x8(codes.y));
#ifdef EXACT_WEIGHTS
  Eight whole = Eight(round(fractions[0] * 255), round(fractions[1] * 255)) - 128;
  return whole * scale + group.offsets[quarter / 2];
#else
  return fractions * (255 * scale) + (group.offsets[quarter / 2] - 128 * scale);
#endif
}

// With a group of an operand's codes: see `operands.glsl`.
#ifdef DOT
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [ 6018, 6019 ],
                  id = 4450) int dot_bytes(uint a, uint b, spirv_literal int format);

float dot_codes(uint type, Group group, uvec4 first, uvec4 second, vec4 facts) {
  ivec2 sums = ivec2(0);
  UNROLLED(i, 4)
    sums +=
        ivec2(dot_bytes(group.codes[i], first[i], 0), dot_bytes(group.codes[4 + i], second[i], 0));
  float total = facts.x * dot(group.scales, vec2(sums));
  return has_offset(type) ? total + dot(group.offsets, facts.yz) : total;
}
#endif
