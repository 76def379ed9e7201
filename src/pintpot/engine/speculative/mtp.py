"""The MTP proposer: drafts with the model's multi-token prediction layer, one pass for each depth.

Passes take time, so `auto` runs them only where they should pay, and otherwise probes now and then.
"""

import logging
from bisect import bisect_right

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Backend, Draft
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.acceptance import AcceptanceRates
from pintpot.engine.speculative.draft_length import best_throughput, net_gain, prune
from pintpot.engine.speculative.proposer import DraftContext, Proposal
from pintpot.engine.stats import Clock

log = logging.getLogger(__name__)

# Before a draft is made, a token's bucket is its depth. Low priors make the layer prove itself in
# probes, which cost a fraction of a wasted step.
FIRST, LATER = 0, 1
DEPTH_PRIORS = (0.25, 0.25)

# Afterwards, its bucket is its depth and the layer's own confidence.
CONFIDENCES = (0.3, 0.5, 0.7, 0.9)
CONFIDENCE_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75) * 2

RARE_WINDOW, MANY_RARE = 64, 10
"""With this many rare tokens among the recent ones, drafts come from the whole vocabulary."""

PROBE_SHARE, PROBE_SHARE_IF_RIGHT = 0.003, 0.02
"""The share of the time that probes may take. The second is scaled by the acceptance rate."""

MAX_CREDIT = 0.3  # the time, in steps, that probes may save up; they start with all of it
REFUND = 0.75  # of a probe's cost, if it was right, so that the next comes sooner


class MtpProposer:
    name = "mtp"

    def __init__(self, backend: Backend, config: SpeculationConfig, clock: Clock) -> None:
        self.enabled = backend.rare_tokens is not None  # the layer is loaded, and has not failed
        self._backend = backend
        self._rare = backend.rare_tokens or range(0)
        self._adaptive = config.kind == "auto"
        self._min_drafts = config.min_drafts
        self._clock = clock
        self._by_depth = AcceptanceRates(DEPTH_PRIORS)
        self._by_confidence = AcceptanceRates(CONFIDENCE_PRIORS)
        self._forks: dict[Sequence, tuple[AcceptanceRates, AcceptanceRates]] = {}  # of those two
        self._credit = MAX_CREDIT
        self._refund = 0.0

    def add(self, sequence: Sequence) -> None:
        self._forks[sequence] = self._by_depth.fork(), self._by_confidence.fork()

    def remove(self, sequence: Sequence) -> None:
        del self._forks[sequence]

    def propose(self, context: DraftContext) -> dict[Sequence, Proposal]:
        if not (self.enabled and context.budget):
            return {}
        depths = self._paying_depths(context) if self._adaptive else context.limits
        depths = {each: depth for each, depth in depths.items() if depth >= self._min_drafts}
        if self._adaptive and not depths:
            depths = self._probe_depths(context)
        depths = {each: got for each, n in depths.items() if (got := context.reserve(each, n))}
        try:
            return self._draft(context, depths) if depths else {}
        except Exception:
            if self._adaptive:  # nobody asked for the layer, so it must not fail every request
                log.warning("the MTP layer failed, so it drafts no more until a restart")
                self.enabled = False
            raise

    def observe(self, sequence: Sequence, outcomes: list[bool]) -> None:
        by_depth, _ = self._forks[sequence]
        for depth, accepted in enumerate(outcomes):
            by_depth.update(LATER if depth else FIRST, accepted)
        if outcomes == [True]:  # or deeper drafts, once they had failed, would never be tried again
            by_depth.update(LATER, by_depth.rates[FIRST])
        self._credit += self._refund * any(outcomes)
        self._refund = 0.0

    def _paying_depths(self, context: DraftContext) -> dict[Sequence, int]:
        """How deep to draft for each sequence, where that should beat the drafts it has."""
        best, costs, budget = context.best, context.costs, context.budget
        pass_cost, expected = costs.passes[self.name], {}
        for sequence, limit in context.limits.items():
            by_depth, _ = self._forks[sequence]
            own = prune(by_depth.cumulative([FIRST, *[LATER] * limit][:limit]))
            if net_gain(own, costs.token + pass_cost) > net_gain(best[sequence], costs.token):
                expected[sequence] = own
        if not expected:
            return {}
        throughput, order = best_throughput(best | expected, costs, budget, expected, pass_cost)
        if throughput <= best_throughput(best, costs, budget)[0]:
            return {}
        return {each: order.count(each) for each in expected if each in order}

    def _probe_depths(self, context: DraftContext) -> dict[Sequence, int]:
        """One token each, in the few steps that there is credit for."""
        pass_cost = context.costs.passes[self.name]
        could_pay = context.costs.token + pass_cost < 1
        rate = could_pay * self._by_depth.rates[FIRST]
        self._credit = min(self._credit + PROBE_SHARE + rate * PROBE_SHARE_IF_RIGHT, MAX_CREDIT)
        idle = [each for each, n in context.limits.items() if n and sum(context.best[each]) < 1]
        if not idle or self._credit < 0:
            return {}
        self._credit -= pass_cost
        self._refund = could_pay * REFUND * pass_cost
        return dict.fromkeys(idle, 1)

    def _draft(
        self, context: DraftContext, depths: dict[Sequence, int]
    ) -> dict[Sequence, Proposal]:
        full_vocab = any(map(self._has_rare_tokens, depths))
        spans = [each.with_drafts(context.batch[each], []) for each in depths]
        # The layer stops once its confidence is too low to pay, unless it is mostly right anyway.
        stops = self._adaptive and self._by_confidence.rates[0] <= 0.5
        floor = min(context.costs.token / 2, 0.25) if stops else 0
        began = self._clock()
        drafts = self._backend.draft(spans, list(depths.values()), floor, full_vocab)
        seconds = (self._clock() - began) / max(len(draft.tokens) for draft in drafts)
        pairs = zip(depths, drafts, strict=True)
        return {each: self._proposal(each, draft, seconds) for each, draft in pairs}

    def _proposal(self, sequence: Sequence, draft: Draft, pass_seconds: float) -> Proposal:
        by_depth, by_confidence = self._forks[sequence]
        buckets = [
            bisect_right(CONFIDENCES, probability) + (depth > 0) * (len(CONFIDENCES) + 1)
            for depth, probability in enumerate(draft.probabilities.tolist())
        ]
        ceiling = 1.5 * by_depth.rates[FIRST]  # a layer can be confident, and always wrong
        return Proposal(draft.tokens.tolist(), buckets, by_confidence, ceiling, pass_seconds)

    def _has_rare_tokens(self, sequence: Sequence) -> bool:
        recent = sequence.tokens[-RARE_WINDOW:].tolist()
        return sum(map(self._rare.__contains__, recent)) >= MANY_RARE
