#version 460
// From the file's blocks to the tiles of `weight_layout.py`, by a type's table of moves.
// Matrix m of `source` goes to `places[m]` of the stack. Grid: runs of tiles; blocks of 64 words.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint matrices, rows, row_bytes, block_bytes, tile_words, place_bytes;
  uint has_places;  // if not, the matrices go to `target`, one after another
  Virtual stack;
  Address source, target, moves, places;
};

#include "common.glsl"

void main() {
  uint across = cdiv(row_bytes, block_bytes), tiles = cdiv(rows, 8) * across;
  uint number = WORKGROUP * (THREADS / 64) + THREAD / 64, matrix = number / tiles,
       tile = number % tiles;
  uint lane = THREAD % 64, at = gl_WorkGroupID.y * 64 + lane, table = gl_WorkGroupID.y * 33 * 64;
  if (matrix >= matrices || at >= tile_words) return;
  uint first_row = tile / across * 8, first_byte = tile % across * block_bytes;
  uint corner = (matrix * rows + first_row) * row_bytes + first_byte, word = 0,
       count = Words(moves).at[table];
  for (uint i = 1; i <= count; ++i) {
    uint move = Words(moves).at[table + 64 * i + lane], byte = move & 511, row = move >> 9 & 7;
    if (first_row + row >= rows || first_byte + byte >= row_bytes) continue;
    uint from = corner + row * row_bytes + byte;
    uint bits = Words(source).at[from / 4] >> (from % 4 * 8 + (move >> 12 & 7));
    word |= (bits & (1u << (move >> 15 & 15)) - 1) << (move >> 19);
  }
  Address to = has_places != 0 ? locate(stack, Words(places).at[matrix], place_bytes)
                               : plus(target, matrix * place_bytes);
  Words(to).at[tile * tile_words + at] = word;
}
