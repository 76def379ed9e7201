"""Which earlier sequences a prompt can resume from, and which of them are worth keeping."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pintpot.engine.pool import Ids


@dataclass(eq=False)
class Entry:
    """Tokens that were read, and the memory that holds them."""

    tokens: Ids
    pages: Ids
    earliest: int  # the shortest prefix that its state can be rewound to
    slot: int | None = None  # None if the model has no recurrent state
    last_used: int = 0
    common: dict["Entry", int] = field(default_factory=dict)  # prefix shared with each other entry

    def reach(self, common: int) -> int:
        """Tokens saved for a prompt that shares this many with the entry."""
        return common if common >= self.earliest else 0

    def covers(self, other: "Entry") -> bool:
        """Whether every prompt that `other` serves is served as well by this entry."""
        return other.common[self] == len(other.tokens) and self.earliest <= other.earliest


class Match(NamedTuple):
    entry: Entry
    tokens: int


def common_prefix(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(np.argmax(differs)) if differs.any() else length


class PrefixCache:
    """An index only: whoever adds or removes an entry accounts for its pages and slot."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._clock = 0  # counts requests, so that an idle hour ages nothing

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def match(self, tokens: Ids) -> Match | None:
        """The entry that saves most of `tokens`. Changes nothing."""
        matches = (Match(e, e.reach(common_prefix(e.tokens, tokens))) for e in self._entries)
        return max((m for m in matches if m.tokens), key=lambda m: m.tokens, default=None)

    def note_request(self, match: Match | None) -> None:
        self._clock += 1
        if match:
            match.entry.last_used = self._clock

    def add(self, entry: Entry) -> list[Entry]:
        """Index the entry, and return those that are now duplicates: perhaps itself."""
        others = list(self._entries)
        for other in others:
            entry.common[other] = other.common[entry] = common_prefix(entry.tokens, other.tokens)
        entry.last_used = self._clock
        self._entries.append(entry)
        for other in others:
            if other.covers(entry):
                other.last_used = self._clock
                return [entry]
        return [other for other in others if entry.covers(other)]

    def remove(self, entry: Entry) -> None:
        self._entries.remove(entry)
        for other in self._entries:
            del other.common[entry]

    def worth(self, entry: Entry) -> float:
        """The tokens that only this entry saves, over its age.

        By age alone, a tool loop's many close snapshots would push out the one at the last user
        turn, which is where the next turn resumes. This thins the close ones instead.
        """
        without = max((other.reach(n) for other, n in entry.common.items()), default=0)
        return (len(entry.tokens) - without) / (self._clock - entry.last_used + 1)
