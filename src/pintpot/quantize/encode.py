"""Rows of float32 as any type that pintpot writes."""

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.formats.quants import FLOAT_TYPES, QUANT_TYPES

TYPES = (*FLOAT_TYPES, *_native.encoded_types())
_INSTRUCTION_SET = _native.instruction_sets()[0]


class BadWeightError(ValueError):
    """A weight is NaN, or more than the type can hold."""


def encode(
    rows: NDArray[np.float32], type: str, importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """[rows, weights] -> [rows, bytes]. `importance` is what an error in each column costs."""
    rows = np.ascontiguousarray(rows)
    if type in FLOAT_TYPES:
        return _as_floats(rows, type)
    out = np.empty((len(rows), QUANT_TYPES[type].row_bytes(rows.shape[1])), np.uint8)
    if importance is None:
        importance = np.ones(rows.shape[1], np.float32)
    if not _native.encode(_INSTRUCTION_SET, type, rows, importance, out):
        raise BadWeightError
    return out


def _as_floats(rows: NDArray[np.float32], type: str) -> NDArray[np.uint8]:
    if not np.abs(rows).max() <= (65504 if type == "F16" else 3e38):
        raise BadWeightError
    if type == "BF16":  # to the nearest, and ties to even
        bits = rows.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16).view(np.uint8)
    return (rows.astype(np.float16) if type == "F16" else rows).view(np.uint8)
