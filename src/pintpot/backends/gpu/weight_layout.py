"""How quantised weights lie on a GPU: the file's bits in another order, and no more of them.

A matrix is cut into tiles of 8 rows by 256 columns, stored left to right and then downwards. A
tile has 64 groups of 32 weights, in the order [half of the row][row][group of that half], so that
one 128-bit load gives a thread the same word of four neighbouring groups. In bytes:

    256 for each word     that 32-bit word of every group's quants: codes, indices or signs
    8 for each meta bit   every group's small scales, in pieces of 32, 16, 8, 4 or 2 bits
    1 for each head bit   every row's float16 scales

Each type is described by where those bits come from in the file's 256 weights. One kernel moves
them for all types, and `unpack.py` or `weights.glsl` reads them. Matrices of floats, FP8 included,
stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant
from pintpot.formats.quants import QUANT_TYPES

TILE_ROWS, TILE_COLUMNS = 8, 256
FLOAT_TYPES = ("F32", "F16", "BF16", "FP8")
CODEBOOK_BYTES = {
    "IQ1_S": 16384,  # IQ1_M's too
    "IQ2_S": 8192,
    "IQ2_XS": 4096,
    "IQ2_XXS": 2048,
    "IQ3_S": 2048,
    "IQ3_XXS": 1024,
}

_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # doubled, to be whole
LEVELS = {"IQ4_NL": _IQ4, "IQ4_XS": _IQ4, "MXFP4": _FP4, "NVFP4": _FP4, **turboquant.LEVELS}
"""What the codes of these types stand for."""

Bits = NDArray[Any]
"""Positions of bits in the file's block, with a value's lowest bit first on the last axis."""

_GROUP = np.arange(8)
_G, _W = _GROUP[:, None], np.arange(32)


@dataclass(frozen=True, eq=False)
class WeightLayout:
    quants: Bits  # [8 groups, words * 32]
    meta: Bits  # [8 groups, bits]
    head: Bits = field(default_factory=lambda: np.empty(0, int))

    @property
    def meta_pieces(self) -> list[int]:
        return [width for width in (32, 16, 8, 4, 2) if self.meta.shape[1] & width]


def tile_bytes(type_name: str) -> int:
    return TILE_ROWS * QUANT_TYPES[type_name].row_bytes(TILE_COLUMNS)


def matrix_bytes(type_name: str, rows: int, columns: int) -> int:
    if type_name in FLOAT_TYPES:
        return rows * QUANT_TYPES[type_name].row_bytes(columns)
    return -(-rows // TILE_ROWS) * -(-columns // TILE_COLUMNS) * tile_bytes(type_name)


def scale_block(tensor: Tensor) -> tuple[int, int]:
    """The rows and columns that share one of the scales kept apart from the weights, or zeros."""
    if tensor.scales:
        return tensor.scales.rows, tensor.scales.columns
    assert tensor.type != "FP8", f"{tensor.name} has no scales"
    return 0, 0


def scale_count(tensor: Tensor) -> int:
    return tensor.scales.values.size if tensor.scales else 0


def merged(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Neighbours of one type are one taller matrix, once stored. Only its shape has meaning."""
    parts = [matrices[0]]
    for matrix in matrices[1:]:
        last = parts[-1]
        seamless = last.type in FLOAT_TYPES or last.shape[0] % TILE_ROWS == 0
        if matrix.type == last.type and seamless and not (matrix.scales or last.scales):
            parts[-1] = replace(last, shape=(last.shape[0] + matrix.shape[0], last.shape[1]))
        else:
            parts.append(matrix)
    return parts


def _bits(byte: ArrayLike, first: ArrayLike = 0, count: int = 8) -> Bits:
    return np.asarray((8 * np.asarray(byte) + np.asarray(first))[..., None] + np.arange(count))


def _each_group(*fields: Bits) -> Bits:
    return np.concatenate([bits.reshape(8, -1) for bits in fields], axis=1)


def _in_lanes(codes: Bits) -> Bits:
    """[8, 32 weights, bits] such that a shift and a mask leave four neighbours, one in a byte."""
    width = codes.shape[-1]
    return codes.reshape(8, width, 8 // width, 4, width).swapaxes(2, 3)


def _nibbles(first: Bits) -> Bits:
    """16 bytes a group: weights 0-15 in the low nibbles, and 16-31 in the high ones."""
    return _bits(first + _W % 16, _W // 16 * 4, 4)


def _shared(first: int, width: int) -> Bits:
    """The K types' way: each 32 bytes hold the same bits of several groups."""
    return _bits(first + 32 * (_G * width // 8) + _W, _G * width % 8, width)


def _sign_word(sevens: Bits, spare: Bits) -> Bits:
    """[8, 4, 7] signs in lanes. Each eighth sign is implied, and a spare bit takes its place."""
    return _in_lanes(np.concatenate([sevens, spare.reshape(8, 4, 1)], axis=2).reshape(8, 32, 1))


def _small_blocks(name: str) -> WeightLayout:
    size = QUANT_TYPES[name].block_bytes
    scale_bits = {"MXFP4": 8, "Q4_1": 32, "Q5_1": 32}.get(name, 16)
    nibbles = _nibbles(size * _G + size - 16)
    if name == "Q8_0":
        quants = _bits(size * _G + 2 + _W)
    elif name in ("IQ4_NL", "MXFP4"):
        quants = nibbles  # in plain order, for a byte permute to look up
    elif name.startswith("Q5"):
        quants = _each_group(_in_lanes(nibbles), _in_lanes(_bits(size * _G + size - 20, _W, 1)))
    else:
        quants = _in_lanes(nibbles)
    return WeightLayout(_each_group(quants), _bits(size * _GROUP, 0, scale_bits))


def _k_blocks(name: str) -> WeightLayout:
    half = np.arange(16)
    if name == "Q2_K":
        codes, meta, head = [_shared(16, 2)], _bits(half), _bits(80, 0, 32)
    elif name == "Q3_K":
        low, high = _bits(96 + half % 8, half // 8 * 4, 4), _bits(104 + half % 4, half // 4 * 2, 2)
        codes = [_shared(32, 2), _shared(0, 1)]
        meta, head = np.hstack([low, high]), _bits(108, 0, 16)
    elif name == "Q6_K":
        nibbles = _bits(64 * (_G // 4) + 32 * (_G % 2) + _W, (_G & 2) * 2, 4)
        codes, meta, head = [nibbles, _shared(128, 2)], _bits(192 + half), _bits(208, 0, 16)
    else:

        def six_bits(first: int, nibble: int) -> Bits:
            later = np.hstack([_bits(12 + half[:4], nibble, 4), _bits(first + half[:4], 6, 2)])
            return np.vstack([_bits(first + half[:4], 0, 6), later])

        codes = [_shared(16, 4)] if name == "Q4_K" else [_shared(48, 4), _shared(16, 1)]
        meta, head = _each_group(six_bits(4, 0), six_bits(8, 4)), _bits(0, 0, 32)
    return WeightLayout(_each_group(*map(_in_lanes, codes)), _each_group(meta), head)


def _indexed_blocks(name: str) -> WeightLayout:
    g, four, head = _GROUP, np.arange(4), _bits(0, 0, 16)
    quants: list[Bits]
    meta = [np.empty((8, 0), int)]
    match name:
        case "IQ4_XS":
            quants, meta = [_nibbles(8 + 16 * _G)], [_bits(4, 4 * g, 4), _bits(2, 2 * g, 2)]
        case "IQ3_S":
            quants = [_bits(2 + 8 * g, 0, 64), _in_lanes(_bits(74 + 4 * _G, _W, 1))]
            meta = [_bits(66 + g), _bits(106, 4 * g, 4)]
        case "IQ3_XXS":
            signs = _sign_word(_bits(66 + 4 * _G, 7 * four, 7), _bits(66 + 4 * g, 28, 4))
            quants = [_bits(2 + 8 * g, 0, 64), signs]
        case "IQ2_S":
            quants = [_bits(2 + 4 * g, 0, 32), _in_lanes(_bits(34 + 4 * _G, _W, 1))]
            meta = [_bits(74 + g), _bits(66 + g)]
        case "IQ2_XS":
            entry = 2 + 8 * _G + 2 * four
            quants = [_bits(entry), _sign_word(_bits(entry, 9, 7), _bits(entry, 8, 1))]
            meta = [_bits(66 + g)]
        case "IQ2_XXS":
            signs = _sign_word(_bits(6 + 8 * _G, 7 * four, 7), _bits(6 + 8 * g, 28, 4))
            quants = [_bits(2 + 8 * g, 0, 32), signs]
        case "IQ1_S":
            quants, meta = [_bits(2 + 4 * g, 0, 32)], [_bits(34 + 2 * g, 0, 16)]
        case _:
            assert name == "IQ1_M", f"{name} has no layout"
            quants = [_bits(4 * g, 0, 32)]
            meta = [_bits(32 + 2 * g, 0, 16), _bits(48 + 2 * (g // 2), 6 * (g % 2), 6)]
            head = _bits(48 + 2 * four, 12, 4).ravel()
    return WeightLayout(_each_group(*quants), _each_group(*meta), head)


def _halved_blocks(name: str) -> WeightLayout:
    """A scale for each 16 weights, and indices in plain order, for a byte permute to look up."""
    if name == "NVFP4":
        block = 36 * (_G // 2)
        nibbles = _bits(block + 4 + 16 * (_G % 2) + _W // 16 * 8 + _W % 8, _W % 16 // 8 * 4, 4)
        return WeightLayout(_each_group(nibbles), _bits((block + 2 * (_G % 2))[:, 0], 0, 16))
    size = QUANT_TYPES[name].block_bytes
    width = (size - 4) // 4
    indices = _bits(size * _G + 4, width * _W, width)
    if name == "TQ3_1S":  # 24 indices as nibbles, whose top bits hold the last eight's
        spare = indices[:, 24:].swapaxes(1, 2).reshape(8, 24, 1)
        indices = np.concatenate([indices[:, :24], spare], axis=2)
    return WeightLayout(_each_group(indices), _bits(size * _GROUP, 0, 32))


@cache
def layout(type_name: str) -> WeightLayout:
    if type_name in ("TQ3_1S", "TQ4_1S", "NVFP4"):
        return _halved_blocks(type_name)
    if type_name == "Q2_0":  # two groups share a scale, and each holds a byte of it
        codes = _bits(18 * (_G // 2) + 2 + 8 * (_G % 2), 2 * _W, 2)
        return WeightLayout(_each_group(_in_lanes(codes)), _bits(18 * (_GROUP // 2) + _GROUP % 2))
    if QUANT_TYPES[type_name].block_weights == 32:
        return _small_blocks(type_name)
    return _k_blocks(type_name) if type_name.endswith("_K") else _indexed_blocks(type_name)


def tile_sources(type_name: str) -> Bits:
    """For each bit of a tile: 4096 * its row + its position in that row's block."""
    described, rows = layout(type_name), 4096 * np.arange(TILE_ROWS)
    splits = np.cumsum(described.meta_pieces)[:-1]
    fields = [
        *np.hsplit(described.quants, described.quants.shape[1] // 32),
        *np.hsplit(described.meta, splits),
    ]
    groups = [bits.reshape(2, 1, 4, bits.shape[1]) + rows[:, None, None] for bits in fields]
    return np.concatenate([*groups, described.head + rows[:, None]], axis=None)


@cache
def moves(type_name: str) -> NDArray[np.int32]:
    """The repack kernel's table: [blocks of 64 words, 33, 64].

    Row 0 of a block is how many more rows are in use. Each entry there moves a run of bits from
    one byte into the word: byte (9 bits), row (3), first bit (3), length (4), target bit (5).
    """
    words = tile_sources(type_name).reshape(-1, 32)
    table = np.zeros((-(-len(words) // 64), 33, 64), np.int32)
    starts = (np.diff(words, prepend=-2) != 1) | (words % 8 == 0)
    word, target = np.nonzero(starts)
    source, lengths = words[starts], np.diff(np.flatnonzero(starts), append=words.size)
    number = np.cumsum(starts, axis=1)[starts]
    table[word // 64, number, word % 64] = source >> 3 | (source & 7) << 12 | lengths << 15
    table[word // 64, number, word % 64] |= target << 19
    table[:, 0] = (table != 0).sum(axis=1).max(axis=1, keepdims=True)
    return table


def codebooks() -> NDArray[np.int8]:
    """Every codebook, end to end. IQ1's entries count in eighths, and are nudged up by one."""
    from gguf import quants

    entries = []
    for name in CODEBOOK_BYTES:
        decoder = getattr(quants, name)
        decoder.init_grid()
        entries.append(decoder.grid * 8 + 1 if name == "IQ1_S" else decoder.grid)
    return np.concatenate(entries, axis=None).astype(np.int8)
