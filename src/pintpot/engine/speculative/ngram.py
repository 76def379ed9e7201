"""The n-gram proposer (prompt lookup): drafts what followed the sequence's suffix last time.

One native scan finds the match, so there is no index to build or hold.
"""

from pintpot import _native
from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Backend
from pintpot.engine.pool import Ids
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.acceptance import AcceptanceRates
from pintpot.engine.speculative.proposer import DraftContext, Proposal
from pintpot.engine.stats import Clock

MIN_FORCED_MATCH = 3
"""`--spec-type ngram` ignores acceptance rates, and drafts after a match of this many tokens."""

MAX_MATCH = 32
"""A match this long ends the search for a longer one."""

ANCHOR_MATCH = 8
"""After a match this long breaks off, as at an edit, the copy is likely to resume nearby."""

PRIORS = (0.1, 0.15, 0.25, 0.35, 0.45, 0.6, 0.75, 0.9)
# A draft token's bucket, by the length of the match that it would extend.
_BUCKETS = (0, 0, 1, 2, 3, *[4] * 3, *[5] * 8, *[6] * 16, *[7] * 16)


class PromptLookup:
    """The search in one sequence."""

    def __init__(self, rates: AcceptanceRates, min_match: int) -> None:
        self._rates = rates
        self._min_match = min_match
        self._distance = 0  # from the last long match back to its original

    def propose(self, tokens: Ids, limit: int) -> Proposal | None:
        end, length = _native.find_repeat(tokens, len(tokens) - self._distance, MAX_MATCH)
        if length < self._min_match:
            return None
        if length >= ANCHOR_MATCH:
            self._distance = len(tokens) - end
        draft: list[int] = tokens[end : end + limit].tolist()
        if len(draft) < limit:  # it runs into itself, so the sequence has this period
            draft = (draft * limit)[:limit]
        if min(draft) < 0:  # an image
            draft = draft[: [token < 0 for token in draft].index(True)]
        buckets = _BUCKETS[length : length + len(draft)]
        return Proposal(draft, buckets, self._rates) if draft else None


class NgramProposer:
    name = "ngram"

    def __init__(self, backend: Backend, config: SpeculationConfig, clock: Clock) -> None:
        self._min_match = 1 if config.kind == "auto" else MIN_FORCED_MATCH
        self._rates = AcceptanceRates(PRIORS)
        self._lookups: dict[Sequence, PromptLookup] = {}

    def add(self, sequence: Sequence) -> None:
        self._lookups[sequence] = PromptLookup(self._rates.fork(), self._min_match)

    def remove(self, sequence: Sequence) -> None:
        del self._lookups[sequence]

    def propose(self, context: DraftContext) -> dict[Sequence, Proposal]:
        return {
            each: proposal
            for each, limit in context.limits.items()
            if limit and (proposal := self._lookups[each].propose(each.tokens, limit))
        }

    def observe(self, sequence: Sequence, outcomes: list[bool]) -> None:
        """Its acceptance rates are all that it learns."""
