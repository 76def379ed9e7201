"""What each KV codec makes of a head: the definition that the kernels are tested against."""

from functools import cache

import numpy as np

from pintpot.core.kv_codecs import (
    LARGEST_ROTATION,
    SIGNS,
    TURBO_UNIT,
    Codec,
    codec_for,
    rotation_size,
)
from pintpot.core.ops import Floats


def round_trip(heads: Floats, name: str) -> Floats:
    """[..., head size], as the cache gives it back."""
    size = heads.shape[-1]
    codec = codec_for(name, size)
    if codec.family == "float":
        return _round_float(heads, *_FLOATS[name])
    if codec.rotated:
        heads = heads @ rotation(size)
    groups = heads.reshape(-1, codec.group(size))
    if codec.family == "q":
        stored = _round_block(groups, codec.bits)
    else:
        stored = _round_to_table(groups, codec) if codec.levels else _round_to_grid(groups)
    stored = stored.reshape(heads.shape)
    return stored @ rotation(size).T if codec.rotated else stored


@cache
def rotation(size: int) -> Floats:
    """A head times this is what a rotated codec rounds."""
    part = rotation_size(size)
    matrix: Floats = np.ones((1, 1), np.float32)
    while len(matrix) < part:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.array([1 - 2 * (SIGNS >> i % LARGEST_ROTATION & 1) for i in range(size)])
    whole = signs[:, None] * np.kron(np.eye(size // part), matrix) / part**0.5
    return np.asarray(whole, np.float32)


# The bits after the point, the exponent of the smallest normal number, and the largest number.
_FLOATS = {"f16": (10, -14, 65504.0), "bf16": (7, -126, 255 * 2.0**120), "fp8": (3, -6, 448.0)}


def _round_float(values: Floats, bits: int, least: int, largest: float) -> Floats:
    values = values.clip(-largest, largest)
    last_place = np.maximum(np.frexp(values)[1] - 1, least) - bits
    rounded: Floats = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    return rounded


def _half(values: Floats) -> Floats:
    return _round_float(values, *_FLOATS["f16"])


def _coarse(scale: Floats, rounding: int) -> Floats:
    """The scale of a group of 64: a half, less its last seven bits."""
    bits = _half(scale).astype(np.float16).view(np.uint16)
    kept = np.minimum((bits + rounding) >> 7, 0xF7) << 7
    return np.asarray(kept.view(np.float16), np.float32)


def _divide(values: Floats, scale: Floats) -> Floats:
    return np.asarray(values / np.where(np.abs(scale) > 1e-30, scale, np.inf), np.float32)


def _round_block(groups: Floats, bits: int) -> Floats:
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=1, keepdims=True), axis=1)
    top = 2 ** (bits - 1) - 1
    scale = np.abs(extreme) / top if bits == 8 else extreme / -(top + 1)
    stored: Floats = np.minimum(np.rint(_divide(groups, scale)), top) * _half(scale)
    return stored


def _round_to_grid(groups: Floats) -> Floats:
    scale = np.abs(groups).max(axis=1, keepdims=True) / 127
    kept = _half(scale / TURBO_UNIT) * TURBO_UNIT
    if groups.shape[1] == 64:
        kept = _coarse(scale / TURBO_UNIT, 127) * TURBO_UNIT
        scale = np.maximum(scale, kept)
    stored: Floats = np.rint(_divide(groups, scale)) * kept
    return stored


def _round_to_table(groups: Floats, codec: Codec) -> Floats:
    table = np.array([-level for level in codec.levels[::-1]] + [*codec.levels], np.float32)

    def nearest(spacing: Floats) -> Floats:
        return table[
            np.searchsorted((table[:-1] + table[1:]) / 2, _divide(groups, spacing), "right")
        ]

    squares = (groups * groups).sum(axis=1, keepdims=True)
    spacing = np.sqrt(squares / groups.shape[1]) * (codec.reach / 127)
    levels = nearest(spacing)
    scale = np.sqrt(squares / (levels * levels).sum(axis=1, keepdims=True))  # keeps the length
    kept = _half(scale / TURBO_UNIT) * TURBO_UNIT
    if groups.shape[1] == 64:
        kept = _coarse(scale / TURBO_UNIT, 64) * TURBO_UNIT
        levels = nearest(_divide(spacing, scale) * kept)
    stored: Floats = levels * kept
    return stored
