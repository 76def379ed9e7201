"""TurboQuant's weight types: each 32 weights are rotated, then rounded to a few centroids.

    half d0 | half d1 | 32 indices of 4 or 3 bits, as one little-endian integer

    r[j] = centroid[index[j]] * (d0 if j < 16 else d1);    weights = signs * (hadamard . r)

The rotation is orthogonal, so kernels rotate the activations once and leave the weights as stored.
"""

import numpy as np
from numpy.typing import NDArray

_UPPER = (0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.732590)
CENTROIDS = {
    "TQ4_1S": (*(-each for each in reversed(_UPPER)), *_UPPER),
    "TQ3_1S": (-1.996684, -1.291398, -0.740341, -0.247508, 0.230106, 0.725222, 1.277503, 1.988943),
}

LEVELS = {
    "TQ4_1S": (-104, -79, -62, -48, -36, -25, -15, -5, 5, 15, 25, 36, 48, 62, 79, 104),
    "TQ3_1S": (-113, -73, -42, -14, 13, 41, 72, 112),
}
LEVEL_UNITS = {"TQ4_1S": 0.0261686, "TQ3_1S": 0.0177043}
"""The kernels' centroids, level * unit: the int8 multiples that fit normal weights best.

They move a weight by 0.3% of a typical one, where TQ4_1S's own rounding moves it by 7%.
"""

NEGATED = sum(1 << j for j, sign in enumerate("+-+-++-+--+-++-+--+-+--+-++-+--+") if sign == "-")
"""Bit j is set if weight j has its sign turned."""


def rotation() -> NDArray[np.float32]:
    """[32, 32]: r = rotation . weights, and weights = r . rotation."""
    j = np.arange(32)
    odd = (np.bitwise_count(j[:, None] & j) + (NEGATED >> j)) & 1
    return np.asarray(np.where(odd, -(32**-0.5), 32**-0.5), np.float32)


def decode(blocks: NDArray[np.uint8], type: str) -> NDArray[np.float32]:
    """[blocks, bytes] -> [blocks, 32]"""
    packed, centroids = blocks[:, 4:], np.array(CENTROIDS[type], np.float32)
    if type == "TQ4_1S":
        indices = np.stack([packed & 15, packed >> 4], axis=-1)
    else:
        triples = packed.reshape(-1, 4, 3) @ np.array([1, 1 << 8, 1 << 16], np.int32)
        indices = triples[..., None] >> np.arange(0, 24, 3, dtype=np.int32) & 7
    scales = blocks[:, :4].copy().view(np.float16).astype(np.float32)
    rotated = centroids[indices].reshape(-1, 2, 16) * scales[..., None]
    return np.asarray(rotated.reshape(-1, 32) @ rotation())
