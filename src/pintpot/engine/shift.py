"""Context shifting: which tokens a sequence loses when it outgrows the context."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pintpot.engine.pictures import Pictures
from pintpot.engine.pool import Ids


class History(NamedTuple):
    tokens: Ids  # a picture's are negative: see `Pictures.stamp`
    boundaries: list[int]  # in order
    pictures: Pictures


def kept_tokens(keep: int, prompt: History, ctx_size: int) -> int:
    """What --keep means for one prompt. The first token stays, since models lean on it."""
    if keep < 0:
        keep = len(prompt.tokens)
    elif keep == 0 and prompt.boundaries:
        keep = prompt.boundaries[0]
    keep = max(1, min(keep, len(prompt.tokens), ctx_size // 2))
    return split.start if (split := prompt.pictures.across(keep)) else keep


def shift(history: History, kept: int, ctx_size: int) -> History:
    """Drop the oldest tokens after the first `kept`, leaving room for at least one more.

    They go in blocks of half the rest of the context, so that a conversation's next turns are cut
    at the same place, and find their prefix in the cache. A picture stays or goes whole.
    """
    tokens, boundaries, pictures = history
    block = max(1, (ctx_size - kept) // 2)
    excess = len(tokens) - ctx_size + 1
    resume = kept + -(-excess // block) * block
    resume = next((each for each in boundaries if resume <= each <= resume + block // 2), resume)
    if split := pictures.across(resume):
        # One near the end is what the answer is about, so it stays if it can.
        last = split.end > len(tokens) - block // 2
        resume = split.start if last and split.start - kept >= excess else split.end
    needed = next((each for each in pictures.within(kept, resume) if each.needed), None)
    if needed and needed.start - kept >= excess:
        resume = needed.start
    moved = [each - resume + kept for each in boundaries if each > resume]
    before = [each for each in boundaries if each < kept]
    later = pictures.within(resume, len(tokens))
    shown = [replace(each, start=each.start - resume + kept) for each in later]
    return History(
        np.concatenate([tokens[:kept], tokens[resume:]]),
        [*before, kept, *moved],
        Pictures([*pictures.within(0, kept), *shown]),
    )
