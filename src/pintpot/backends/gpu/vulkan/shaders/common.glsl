// Memory, the step's tables, and passing values between threads.

#define THREAD gl_LocalInvocationID.x
#define WORKGROUP (gl_WorkGroupID.x + first_workgroup)
#define WORD(i) Words(scratch).at[i]
#define INT(i) Ints(scratch).at[i]
#define FLOAT(i) Floats(scratch).at[i]

// A thread usually holds eight neighbouring values.
#define Eight mat2x4
const Eight ZEROS = Eight(0);
const float LOWEST = -1e30;

// As in `executor/tables.py` and `core/step.py`.
const uint RECORD = 8, SNAPSHOT = 4, PAGE_TOKENS = 64, SHORT_SPAN = 8;
struct Span {
  uint first_row, count, start, slot, journalled, cursor;
};

Span span_at(uint record) {
  uvec4 a = Words4(scratch).at[record / 4], b = Words4(scratch).at[record / 4 + 1];
  return Span(a.x, a.y, a.z, a.w, b.x, b.y);
}

uint cdiv(uint count, uint block) { return (count + block - 1) / block; }

Address plus(Address address, uint bytes) {
  uint carry, low = uaddCarry(address.x, bytes, carry);
  return Address(low, address.y + carry);
}

const uint MAX_BLOCKS = 4096;

// The thing at `index` in an arena. No block is longer than 2^BLOCK_BITS, so the search is short.
Address locate(Virtual first, uint index, uint stride) {
  uvec2 offset;
  umulExtended(index, stride, offset.y, offset.x);
  uvec2 wanted = plus(uvec2(first), offset.x) + uvec2(0, offset.y);
  // A driver may run this for threads that have left, whose index can be anything.
  uint block = min(wanted.y << (32 - BLOCK_BITS) | wanted.x >> BLOCK_BITS, MAX_BLOCKS - 2);
  uvec4 found = Words4(blocks).at[block], next = Words4(blocks).at[++block];
  while (next.y < wanted.y || (next.y == wanted.y && next.x <= wanted.x)) {
    found = next;
    next = Words4(blocks).at[++block];
  }
  return plus(found.zw, wanted.x - found.x);
}

Eight load_eight(Address floats, uint at) {
  return Eight(Floats4(floats).at[at / 4], Floats4(floats).at[at / 4 + 1]);
}

void store_eight(Address floats, uint at, Eight x) {
  Floats4(floats).at[at / 4] = x[0];
  Floats4(floats).at[at / 4 + 1] = x[1];
}

vec4 from_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
Eight from_halves(uvec4 words) { return Eight(from_halves(words.xy), from_halves(words.zw)); }

// Unlike `clamp`, this lets a NaN through.
vec4 within(vec4 x, float limit) {
  return mix(x, sign(x) * limit, greaterThan(abs(x), vec4(limit)));
}

uvec2 to_halves(vec4 x) {
  x = within(x, 65504);
  return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}
uvec4 to_halves(Eight x) { return uvec4(to_halves(x[0]), to_halves(x[1])); }

vec4 from_bfloats(uvec2 words) {
  return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & ~65535u);
}

// An E4M3 number is a float16 of 256 times less, with its bits moved.
vec4 from_fp8(uint word) {
  uint even = (word << 7 & 0x3F803F80u) | (word << 8 & 0x80008000u);
  uint odd = (word >> 1 & 0x3F803F80u) | (word & 0x80008000u);
  return from_halves(uvec2(even, odd)).xzyw * 256;
}

uint to_bytes(ivec4 codes) {
  uvec4 bytes = uvec4(codes & 255) << uvec4(0, 8, 16, 24);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

float dot8(Eight a, Eight b) { return dot(a[0], b[0]) + dot(a[1], b[1]); }
float largest(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }
float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80))); }
vec4 sigmoid(vec4 x) { return 1 / (1 + exp(min(-x, 80))); }
Eight sigmoid(Eight x) { return Eight(sigmoid(x[0]), sigmoid(x[1])); }
Eight silu(Eight x) { return matrixCompMult(x, sigmoid(x)); }
float inverse_or_zero(float x) { return abs(x) > 1e-30 ? 1 / x : 0; }

// Turns a float's bits into an integer of the same order, and back.
int ordered(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }
