"""How likely each guessed token is to be right, learnt from those before."""

from collections.abc import Sequence
from typing import NamedTuple

from pintpot.engine.request import Source

ENGINE_MEMORY = 64
REQUEST_MEMORY = 24
"""About how many outcomes of one class a chance averages over."""

INHERITED = 4
"""A request starts from the engine's chances, as if they were this many outcomes of its own."""


class Odds:
    """For each class of guess, the chance that it is right if those before it in the draft are."""

    def __init__(self, chances: Sequence[float], parent: "Odds | None" = None) -> None:
        self.chances = list(chances)
        self._parent = parent
        self._memory = REQUEST_MEMORY if parent else ENGINE_MEMORY
        self._outcomes = [1] * len(chances)
        if parent:  # it knows no more than its parent does
            self._outcomes = [min(each, INHERITED) for each in parent._outcomes]

    def branch(self) -> "Odds":
        """One request's, whose outcomes count here too."""
        return Odds(self.chances, self)

    def note(self, group: int, right: float) -> None:
        self._outcomes[group] = weight = min(self._outcomes[group] + 1, self._memory)
        self.chances[group] += (right - self.chances[group]) / weight
        if self._parent:
            self._parent.note(group, right)

    def running(self, groups: Sequence[int]) -> list[float]:
        """The chance of each token together with all before it."""
        chance = 1.0
        return [chance := chance * self.chances[group] for group in groups]


class Guess(NamedTuple):
    """What one source expects to follow a sequence."""

    source: Source
    tokens: list[int]
    groups: Sequence[int]  # each token's class in `odds`
    odds: Odds

    def settle(self, picked: Sequence[int]) -> list[bool]:
        """Learn from the tokens that did follow, up to the first wrong guess.

        The first is judged even if no step checked it, so a source is measured while it is idle.
        """
        outcomes = []
        for token, group, truth in zip(self.tokens, self.groups, picked, strict=False):
            outcomes.append(token == truth)
            self.odds.note(group, token == truth)
            if token != truth:
                break
        return outcomes
