"""The rotation of the rotated KV codecs: signs, then a Hadamard matrix. See `kv_codecs`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.core import kv_codecs

LARGEST = constexpr(kv_codecs.LARGEST_ROTATION)
_SIGNS = tuple(kv_codecs.SIGNS >> at & 0xFFFF for at in range(0, kv_codecs.LARGEST_ROTATION, 16))


@triton.constexpr_function
def _sixteen_signs(index: int) -> int:
    return _SIGNS[index]


@triton.jit
def _signed(parts: tensor) -> tensor:
    """Also makes up for the Hadamard matrix, whose entries here are 1 and -1."""
    SIZE: constexpr = parts.shape[1]
    at = tl.arange(0, SIZE)[None, :]
    bits = tl.zeros_like(at)
    for index in tl.static_range(SIZE // 16):
        bits = tl.where(at // 16 == index, _sixteen_signs(index), bits)
    return parts * tl.where(((bits >> (at % 16)) & 1) != 0, -(SIZE**-0.5), SIZE**-0.5)


@triton.jit
def _hadamard(parts: tensor) -> tensor:
    """Each round puts the sums of neighbours in the first half, and their differences after."""
    N: constexpr = parts.shape[0]
    SIZE: constexpr = parts.shape[1]
    for done in tl.static_range(8):
        if (1 << done) < SIZE:
            a, b = tl.split(tl.reshape(parts, (N, SIZE // 2, 2)))
            parts = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (N, SIZE))
    return parts


@triton.jit
def rotate(heads: tensor, SIZE: constexpr, BACK: constexpr) -> tensor:
    """`heads` is whole heads of SIZE, one after another, in any shape of two axes."""
    PART: constexpr = SIZE if SIZE < LARGEST else LARGEST
    parts = tl.reshape(heads, (heads.shape[0] * heads.shape[1] // PART, PART))
    parts = _signed(_hadamard(parts)) if BACK else _hadamard(_signed(parts))
    return tl.reshape(parts, heads.shape)
