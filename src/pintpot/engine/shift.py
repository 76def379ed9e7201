"""Context shifting: which tokens a sequence loses when it outgrows the context."""

from typing import NamedTuple

import numpy as np

from pintpot.engine.pool import Ids


class Shifted(NamedTuple):
    tokens: Ids
    boundaries: list[int]


def kept_tokens(keep: int, prompt_length: int, boundaries: list[int], ctx_size: int) -> int:
    """What --keep means for one prompt. The first token stays, since models lean on it."""
    if keep < 0:
        keep = prompt_length
    elif keep == 0 and boundaries:
        keep = boundaries[0]
    return max(1, min(keep, prompt_length, ctx_size // 2))


def shift(tokens: Ids, boundaries: list[int], kept: int, ctx_size: int) -> Shifted:
    """Drop the oldest tokens after the first `kept`, leaving room for at least one more.

    They go in blocks of half the rest of the context, so that a conversation's next turns are cut
    at the same place, and find their prefix in the cache.
    """
    block = max(1, (ctx_size - kept) // 2)
    excess = len(tokens) - ctx_size + 1
    resume = kept + -(-excess // block) * block
    resume = next((each for each in boundaries if resume <= each <= resume + block // 2), resume)
    moved = [each - resume + kept for each in boundaries if each > resume]
    before = [each for each in boundaries if each < kept]
    return Shifted(np.concatenate([tokens[:kept], tokens[resume:]]), [*before, kept, *moved])
