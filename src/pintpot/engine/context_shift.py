"""Context shifting: which tokens a sequence loses when it outgrows the context."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pintpot.engine.images import SequenceImages
from pintpot.engine.pool import Ids


class History(NamedTuple):
    tokens: Ids  # an image's are negative: see `SequenceImages.hash_into`
    boundaries: list[int]  # in order
    images: SequenceImages


def kept_tokens(keep: int, prompt: History, ctx_size: int) -> int:
    """What --keep means for one prompt. The first token stays, since models lean on it."""
    if keep < 0:
        keep = len(prompt.tokens)
    elif keep == 0 and prompt.boundaries:
        keep = prompt.boundaries[0]
    keep = max(1, min(keep, len(prompt.tokens), ctx_size // 2))
    return split.start if (split := prompt.images.across(keep)) else keep


def shift(history: History, kept: int, ctx_size: int) -> History:
    """Drop the oldest tokens after the first `kept`, leaving room for at least one more.

    They go in blocks of half the rest of the context, so that a conversation's next turns are cut
    at the same place, and find their prefix in the cache. An image stays or goes whole.
    """
    tokens, boundaries, images = history
    block = max(1, (ctx_size - kept) // 2)
    excess = len(tokens) - ctx_size + 1
    resume = kept + -(-excess // block) * block
    resume = next((each for each in boundaries if resume <= each <= resume + block // 2), resume)
    if split := images.across(resume):
        # One near the end is what the answer is about, so it stays if it can.
        last = split.end > len(tokens) - block // 2
        resume = split.start if last and split.start - kept >= excess else split.end
    needed = next((each for each in images.within(kept, resume) if each.needed), None)
    if needed and needed.start - kept >= excess:
        resume = needed.start
    moved = [each - resume + kept for each in boundaries if each > resume]
    before = [each for each in boundaries if each < kept]
    later = images.within(resume, len(tokens))
    shown = [replace(each, start=each.start - resume + kept) for each in later]
    return History(
        np.concatenate([tokens[:kept], tokens[resume:]]),
        [*before, kept, *moved],
        SequenceImages([*images.within(0, kept), *shown]),
    )
