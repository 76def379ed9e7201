"""Sampling on the GPU, so that a step copies a token to the host and not a row of logits."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.ptx import gdc_wait


@triton.jit
def argmax(
    x: tensor, out: tensor, limit: tensor, stride: tensor, BLOCK: constexpr, ARCH: constexpr
) -> None:
    """`step.greedy_tokens` of one row."""
    gdc_wait(ARCH)
    row = x + tl.program_id(0).to(tl.int64) * stride
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    best_ids = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, limit, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(row + ids, ids < limit, -float("inf"))
        logits = tl.where(logits == logits, logits, float("inf"))  # a NaN must win, to be seen
        best_ids = tl.where(logits > best, ids, best_ids)
        best = tl.maximum(best, logits)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_ids, limit))
    tl.store(out + tl.program_id(0), tl.where(tl.abs(peak) < float("inf"), token, -1))
