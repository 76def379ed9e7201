"""Runs the MTP layer: for which requests, how deep, and how often while it does not pay."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pintpot.core.step import Backend, Span
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative import choice, mtp
from pintpot.engine.speculative.acceptance import Guess, Odds
from pintpot.engine.speculative.choice import Chances
from pintpot.engine.speculative.costs import DraftCosts
from pintpot.engine.speculative.mtp import Foresight

PROBE_SHARE, PROBE_SHARE_IF_SURE = 0.003, 0.02
"""Of the time, what a layer that does not pay may take to show that it would again. The second is
added in proportion to how often it is right."""

FIRST_PROBES = 0.3
"""In steps: what it may take at the start."""

REFUND = 0.75
"""Of a probe's cost, if it was right: the next comes sooner."""


class Drafted(NamedTuple):
    guesses: dict[Sequence, Guess]
    passes: int
    seconds: float


class Passes:
    def __init__(self, backend: Backend, rare: range, clock: Callable[[], float]) -> None:
        self._backend = backend
        self._rare = rare
        self._clock = clock
        self._by_depth = Odds(mtp.DEPTH_PRIORS)
        self._by_confidence = Odds(mtp.CONFIDENCE_PRIORS)
        self.requests: dict[Sequence, Foresight] = {}
        self._credit = FIRST_PROBES
        self._refund = 0.0

    def add(self, sequence: Sequence) -> None:
        self.requests[sequence] = Foresight(self._by_depth.branch(), self._by_confidence.branch())

    def depths(
        self, limits: Mapping[Sequence, int], looked_up: Chances, costs: DraftCosts, room: int
    ) -> dict[Sequence, int]:
        """How deep to draft for each, where that promises more than the look-up does."""
        hoped = {}
        for sequence, limit in limits.items():
            own = choice.hopeful(self.requests[sequence].expected(limit))
            gain = choice.surplus(own, costs.price + costs.mtp_pass)
            if gain > choice.surplus(looked_up[sequence], costs.price):
                hoped[sequence] = own
        if not hoped:
            return {}
        worth, order = choice.best(looked_up | hoped, costs, room, hoped)
        if worth <= choice.best(looked_up, costs, room)[0]:
            return {}
        return {each: order.count(each) for each in hoped if each in order}

    def probes(
        self, limits: Mapping[Sequence, int], looked_up: Chances, costs: DraftCosts
    ) -> dict[Sequence, int]:
        """For a step in which it does not pay: mostly none."""
        could_pay = costs.price + costs.mtp_pass < 1
        hope = could_pay * self._by_depth.chances[mtp.FIRST]
        self._credit = min(self._credit + PROBE_SHARE + hope * PROBE_SHARE_IF_SURE, FIRST_PROBES)
        idle = [each for each, limit in limits.items() if limit and sum(looked_up[each]) < 1]
        if not idle or self._credit < 0:
            return {}
        self._credit -= costs.mtp_pass
        self._refund = could_pay * REFUND * costs.mtp_pass
        return dict.fromkeys(idle, 1)

    def run(
        self, batch: Mapping[Sequence, Span], counts: dict[Sequence, int], floor: float
    ) -> Drafted:
        """Their pages must be reserved."""
        wide = any(mtp.needs_rare(each.tokens, self._rare) for each in counts)
        spans = [each.with_drafts(batch[each], []) for each in counts]
        if self._by_confidence.chances[0] > 0.5:  # it is mostly right even when it has most doubt
            floor = 0
        began = self._clock()
        drafts = self._backend.draft(spans, list(counts.values()), floor, wide)
        seconds = self._clock() - began
        pairs = zip(counts, drafts, strict=True)
        guesses = {each: self.requests[each].guess(draft) for each, draft in pairs}
        return Drafted(guesses, max(len(draft.tokens) for draft in drafts), seconds)

    def learn(self, sequence: Sequence, outcomes: list[bool]) -> None:
        self.requests[sequence].learn(outcomes)
        self._credit += self._refund * any(outcomes)
        self._refund = 0.0
