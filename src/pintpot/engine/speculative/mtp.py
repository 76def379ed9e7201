"""Drafts from the model's MTP layer: what is known of them before they are made, and after."""

from bisect import bisect_right

from pintpot.core.step import Draft
from pintpot.engine.pool import Ids
from pintpot.engine.speculative.acceptance import Guess, Odds

FIRST, LATER = 0, 1
DEPTH_PRIORS = (0.25, 0.25)
"""Low, so that a layer earns its place in probes, which cost a fraction of a wasted step."""

# Once made, a guess's class is its depth's and that of the layer's own confidence.
_CONFIDENCES = (0.3, 0.5, 0.7, 0.9)
CONFIDENCE_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75) * 2

RECENT = 64
MANY_RARE = 10
"""With this many rare tokens among the recent ones, drafts come from the whole vocabulary."""


class Foresight:
    """One request's."""

    def __init__(self, by_depth: Odds, by_confidence: Odds) -> None:
        self._by_depth = by_depth
        self._by_confidence = by_confidence

    @property
    def trust(self) -> float:
        """The most chance that a draft is given: a layer can be confident, and always wrong."""
        return 1.5 * self._by_depth.chances[FIRST]

    def expected(self, most: int) -> list[float]:
        return self._by_depth.running([FIRST, *[LATER] * most][:most])

    def guess(self, draft: Draft) -> Guess:
        groups = [
            bisect_right(_CONFIDENCES, probability) + (depth > 0) * (len(_CONFIDENCES) + 1)
            for depth, probability in enumerate(draft.probabilities.tolist())
        ]
        return Guess("mtp", draft.tokens.tolist(), groups, self._by_confidence)

    def learn(self, outcomes: list[bool]) -> None:
        for depth, right in enumerate(outcomes):
            self._by_depth.note(LATER if depth else FIRST, right)
        if outcomes == [True]:  # or deeper drafts, once they had failed, would never be tried again
            self._by_depth.note(LATER, self._by_depth.chances[FIRST])


def needs_rare(tokens: Ids, rare: range) -> bool:
    recent = tokens[-RECENT:].tolist()
    return sum(map(rare.__contains__, recent)) >= MANY_RARE
