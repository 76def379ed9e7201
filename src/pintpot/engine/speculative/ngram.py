"""Drafts from the conversation: what followed the last time that it ended as it does now.

One native scan finds the place, so there is no index to build or hold.
"""

from pintpot import _native
from pintpot.engine.pool import Ids
from pintpot.engine.speculative.acceptance import Guess, Odds

ENOUGH = 32
"""A repeat this long is followed without a search for a longer one."""

ANCHORED = 8
"""After a repeat this long breaks off, as at an edit, the text is likely to resume nearby."""

PRIORS = (0.1, 0.15, 0.25, 0.35, 0.45, 0.6, 0.75, 0.9)
# A guess's class, by the length of the repeat that it would prolong.
_GROUPS = (0, 0, 1, 2, 3, *[4] * 3, *[5] * 8, *[6] * 16, *[7] * 16)


class Lookup:
    """One request's."""

    def __init__(self, odds: Odds, shortest: int) -> None:
        self._odds = odds
        self._shortest = shortest
        self._distance = 0  # from the last long repeat back to its original

    def guess(self, tokens: Ids, most: int) -> Guess | None:
        end, length = _native.find_repeat(tokens, len(tokens) - self._distance, ENOUGH)
        if length < self._shortest:
            return None
        if length >= ANCHORED:
            self._distance = len(tokens) - end
        following: list[int] = tokens[end : end + most].tolist()
        if len(following) < most:  # it runs into itself, so the text has this period
            following = (following * most)[:most]
        if min(following) < 0:  # an image
            following = following[: [token < 0 for token in following].index(True)]
        groups = _GROUPS[length : length + len(following)]
        return Guess("ngram", following, groups, self._odds) if following else None
