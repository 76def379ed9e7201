"""Sorting the rows of a matrix whose parts take turns."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import LazyBuffer, Scales, Tensor, materialized
from pintpot.formats.files import release_pages


def deinterleave(matrix: Tensor, heights: Sequence[int]) -> Tensor:
    """A lazy copy with each part's rows together. In `matrix`, a turn has `heights` of them."""
    turns = np.arange(matrix.shape[0]).reshape(-1, sum(heights))
    order = np.concatenate(np.hsplit(turns, np.cumsum(heights)[:-1]), axis=None)
    scales = matrix.scales
    if scales and len(scales.values) > 1:
        run = math.gcd(scales.rows, *heights)
        scales = Scales(scales.values[order[::run] // scales.rows], run, scales.columns)

    def write(out: NDArray[np.uint8]) -> None:
        with materialized([matrix]):
            out[...] = matrix.data[order]
        release_pages(matrix.data)

    copy = LazyBuffer(matrix.data.shape, write)
    return replace(matrix, data=copy.data, scales=scales, lazy=copy)
