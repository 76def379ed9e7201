"""From the file's blocks to the tiles of `weight_layout.py`, by each type's table of moves."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def repack(
    source: tensor,
    target: tensor,
    moves: tensor,
    places: tensor,
    matrices: tensor,
    rows: tensor,
    row_bytes: tensor,
    block_bytes: tensor,
    place_words: tensor,
    TILES: constexpr,
) -> None:
    """Matrix m of `source` goes to places[m] in `target`. Grid: tiles, blocks of words."""
    across = tl.cdiv(row_bytes, block_bytes)
    tiles = tl.cdiv(rows, 8) * across
    number = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None]
    matrix, tile = number // tiles, number % tiles
    first_row, first_byte = tile // across * 8, tile % across * block_bytes
    corner = (matrix * rows + first_row) * row_bytes + first_byte
    lane = tl.arange(0, 64)[None, :]
    moves += tl.program_id(1) * (33 * 64)
    word = tl.zeros((TILES, 64), tl.int32)
    for index in range(tl.load(moves)):
        move = tl.load(moves + (index + 1) * 64 + lane)
        byte, row = move & 511, (move >> 9) & 7
        inside = (matrix < matrices) & (first_row + row < rows) & (first_byte + byte < row_bytes)
        bits = tl.load(source + (corner + row * row_bytes + byte), inside, 0).to(tl.int32)
        word |= ((bits >> ((move >> 12) & 7)) & ((1 << ((move >> 15) & 15)) - 1)) << (move >> 19)
    place = tl.load(places + matrix, matrix < matrices, 0).to(tl.int64)
    at, tile_words = tl.program_id(1) * 64 + lane, 2 * block_bytes
    wanted = (matrix < matrices) & (at < tile_words)
    tl.store(target + place * place_words + (tile * tile_words + at), word, wanted)
