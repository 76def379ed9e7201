"""One head's keys or values in one page.

f16    [64 tokens][size] float16
q8_0   [64 tokens][size] int8, then [64 tokens][size / 32] float16 scales
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu import sizes
from pintpot.backends.gpu.kernels.constants import PAGE_TOKENS
from pintpot.backends.gpu.kernels.operands import quantise, to_half
from pintpot.backends.gpu.kernels.ptx import opaque, widen

head_bytes = triton.constexpr_function(sizes.head_bytes)


@triton.jit
def write(head: tensor, token: tensor, values: tensor, wanted: tensor, CODEC: constexpr) -> None:
    """`values` is [n, size]; the others are [n, 1]."""
    N: constexpr = values.shape[0]
    SIZE: constexpr = values.shape[1]
    at = token * SIZE + tl.arange(0, SIZE)[None, :]
    if CODEC == "f16":
        tl.store(head.to(tl.pointer_type(tl.float16)) + at, to_half(values), wanted)
    else:
        codes, scale = quantise(tl.reshape(values, (N * SIZE // 32, 32)))
        codes = tl.reshape(codes, (N, SIZE)).to(tl.int8)
        tl.store(head.to(tl.pointer_type(tl.int8)) + at, codes, wanted)
        scales = (head + PAGE_TOKENS * SIZE).to(tl.pointer_type(tl.float16))
        scales += token * (SIZE // 32) + tl.arange(0, SIZE // 32)[None, :]
        tl.store(scales, to_half(tl.reshape(scale, (N, SIZE // 32))), wanted)


@triton.jit
def read(
    head: tensor,
    first: tensor,
    TOKENS: constexpr,
    SIZE: constexpr,
    CODEC: constexpr,
    TRANSPOSED: constexpr,
    ARCH: constexpr,
) -> tensor:
    """[TOKENS, SIZE] float16. Pages hold only finite values, so stale ones need no mask here."""
    if CODEC == "f16":
        at = (first + tl.arange(0, TOKENS)[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
        out = tl.load(head.to(tl.pointer_type(tl.float16)) + at)
    else:
        group = first * (SIZE // 32) + tl.arange(0, TOKENS * SIZE // 32)[:, None]
        words = tl.load(head.to(tl.pointer_type(tl.int32)) + (8 * group + tl.arange(0, 8)[None, :]))
        scale = tl.load((head + PAGE_TOKENS * SIZE).to(tl.pointer_type(tl.float16)) + group)
        out = tl.reshape(widen(words, scale, tl.zeros_like(scale), ARCH), (TOKENS, SIZE))
    if TRANSPOSED:
        out = tl.trans(out)
    return out if CODEC == "f16" else opaque(out, ARCH)
