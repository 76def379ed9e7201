"""Chooses which of the proposers' drafts each step verifies, and learns their rates and costs."""

from collections.abc import Mapping

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Backend, Span
from pintpot.engine.request import DraftCounts
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.costs import DraftCosts
from pintpot.engine.speculative.draft_length import best_throughput, net_gain, prune, rank
from pintpot.engine.speculative.mtp import MtpProposer
from pintpot.engine.speculative.ngram import NgramProposer
from pintpot.engine.speculative.proposer import DraftContext, Proposal, Proposer, Reserve
from pintpot.engine.stats import Clock

PROPOSERS: list[type[Proposer]] = [NgramProposer, MtpProposer]  # asked in order: cheapest first

PROBE_PROBABILITY = 0.15
"""A draft this likely would pay on some machine, so it is worth timing on this one."""

PROMISING_PROBABILITY = 0.4
"""After a proposal this likely, a chance to draft is worth more than queueing a step ahead."""


class Speculator:
    def __init__(
        self, backend: Backend, config: SpeculationConfig, reserve: Reserve, clock: Clock
    ) -> None:
        self._backend = backend
        self._config = config
        self._reserve = reserve
        self._adaptive = config.kind == "auto"
        self.proposers = [
            each(backend, config, clock) for each in PROPOSERS if config.kind in ("auto", each.name)
        ]
        self._tables: dict[tuple[int, int], DraftCosts] = {}

        # These describe the present step.
        self._number = 0
        self._costs: DraftCosts | None = None  # None if its time says nothing about drafts
        self._proposals: dict[Sequence, list[tuple[Proposer, Proposal]]] = {}  # the best first
        self._pass_seconds: dict[str, float] = {}
        self._drafts: dict[Sequence, list[int]] = {}
        self.promising = False  # whether the next step may well have drafts

    def add(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._proposals.pop(sequence, None)
        self._drafts.pop(sequence, None)
        for proposer in self.proposers:
            proposer.remove(sequence)

    def propose(
        self, batch: Mapping[Sequence, Span], queued: bool = False
    ) -> dict[Sequence, list[int]]:
        """The drafts to verify in this step, with pages reserved for them.

        A step that is `queued` already gets none, but it still shows how the proposals fare.
        """
        self._number += 1
        self._costs, self._proposals, self._pass_seconds, self._drafts = None, {}, {}, {}
        self.promising = False
        if not (self._config.max_drafts and (context := self._context(batch))):
            return {}
        if len(context.limits) == len(batch) and not queued:
            self._costs = context.costs
        for proposer in self.proposers:
            for sequence, proposal in proposer.propose(context).items():
                self._consider(context, sequence, proposer, proposal)
        firsts = (own[0] for own in context.best.values() if own)
        self.promising = max(firsts, default=0) > PROMISING_PROBABILITY
        if queued or not any(context.best.values()):
            return {}
        for sequence, count in self._lengths(context).items():
            if count >= self._config.min_drafts and (count := self._reserve(sequence, count)):
                _, best = self._proposals[sequence][0]
                self._drafts[sequence] = best.tokens[:count]
        return dict(self._drafts)

    def observe_step(self, seconds: float) -> None:
        if costs := self._costs:
            drafts = sum(map(len, self._drafts.values()))
            for name, pass_seconds in self._pass_seconds.items():
                costs.observe_pass(name, pass_seconds, drafts, seconds)
            costs.observe_step(self._number, drafts, seconds)

    def observe(self, sequence: Sequence, sampled: list[int]) -> tuple[str, DraftCounts] | None:
        """Learn from the step's tokens. If it verified a draft, returns whose, and how it fared.

        Every proposal is scored, verified or not, so a proposer is measured while it is unused.
        """
        proposals = self._proposals.get(sequence, [])
        for proposer, each in proposals:
            outcomes = []
            for token, bucket, truth in zip(each.tokens, each.buckets, sampled, strict=False):
                outcomes.append(token == truth)
                each.rates.update(bucket, token == truth)
                if token != truth:
                    break
            proposer.observe(sequence, outcomes)
        if not (draft := self._drafts.get(sequence)):
            return None
        return proposals[0][0].name, DraftCounts(1, len(draft), max(len(sampled) - 1, 0))

    def _context(self, batch: Mapping[Sequence, Span]) -> DraftContext | None:
        """None if no sequence is decoding."""
        longest, capacity = self._config.max_drafts, self._backend.capacity
        tokens, outputs, depth = capacity.step_tokens, capacity.step_outputs, 0
        limits: dict[Sequence, int] = {}
        for sequence, span in batch.items():
            tokens, outputs = tokens - len(span.tokens), outputs - span.outputs
            if sequence.decoding:
                limits[sequence] = min(longest, sequence.draft_room)
                depth += sequence.length
        if not limits:
            return None
        key = len(limits), (depth >> 12).bit_length()  # attention's share grows with depth
        if not (costs := self._tables.get(key)):
            costs = self._tables[key] = DraftCosts(len(limits), len(limits) * longest)
        budget = min(tokens, outputs)
        return DraftContext(batch, limits, budget, {s: [] for s in limits}, costs, self._reserve)

    def _consider(
        self, context: DraftContext, sequence: Sequence, proposer: Proposer, proposal: Proposal
    ) -> None:
        """Keep a proposal, and put it first if it is the sequence's best so far."""
        if proposal.pass_seconds is not None:
            self._pass_seconds[proposer.name] = proposal.pass_seconds
        if self._adaptive:
            cumulative = proposal.rates.cumulative(proposal.buckets)
            own = prune([min(each, proposal.ceiling) for each in cumulative])
        else:  # any falling order will do, so that a small budget is shared evenly
            own = [1 / (depth + 1) for depth in range(len(proposal.tokens))]
        others = self._proposals.setdefault(sequence, [])
        best, cost = context.best[sequence], context.costs.token
        if not others or (net_gain(own, cost), sum(own)) > (net_gain(best, cost), sum(best)):
            context.best[sequence] = own
            others.insert(0, (proposer, proposal))
        else:
            others.append((proposer, proposal))

    def _lengths(self, context: DraftContext) -> dict[Sequence, int]:
        """How many tokens of each sequence's best proposal to verify."""
        ranked = rank(context.best)[: context.budget]
        count = len(ranked)
        if self._adaptive and ranked:
            count = len(best_throughput(context.best, context.costs, context.budget)[1])
            if self._costs and (count or ranked[0][0] > PROBE_PROBABILITY):
                count = self._costs.probe(count, len(ranked))
        order = [sequence for _, sequence in ranked[:count]]
        return {each: order.count(each) for each in context.best if each in order}
