"""Chooses each step's drafts, and learns from what became of them."""

import logging
from collections.abc import Callable, Mapping

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Backend, Span
from pintpot.engine.request import DraftCounts, Source
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative import choice, ngram
from pintpot.engine.speculative.acceptance import Guess, Odds
from pintpot.engine.speculative.choice import Chances
from pintpot.engine.speculative.costs import DraftCosts
from pintpot.engine.speculative.ngram import Lookup
from pintpot.engine.speculative.passes import Drafted, Passes

log = logging.getLogger(__name__)

SHORTEST_FORCED = 3
"""With no odds to go by, `ngram` drafts after a repeat of this many tokens."""

PROMISING = 0.15
"""A draft this likely would pay on some machine, so it is worth timing on this one."""

Reserve = Callable[[Sequence, int], int]
"""Gives a sequence pages for up to so many drafts, and says for how many."""


class Speculator:
    def __init__(
        self,
        backend: Backend,
        config: SpeculationConfig,
        reserve: Reserve,
        clock: Callable[[], float],
    ) -> None:
        self._backend = backend
        self._reserve = reserve
        self._most = config.max_drafts
        self._least = config.min_drafts
        self._adapts = config.kind == "auto"
        self._looks_up = config.kind in ("auto", "ngram")
        self._mtp = None
        if config.kind in ("auto", "mtp") and backend.rare_tokens is not None:
            self._mtp = Passes(backend, backend.rare_tokens, clock)
        self._by_length = Odds(ngram.PRIORS)
        self._lookups: dict[Sequence, Lookup] = {}
        self._tables: dict[tuple[int, int], DraftCosts] = {}

        # These describe the present step.
        self._number = 0
        self._costs: DraftCosts | None = None  # None if its time says nothing about drafts
        self._guesses: dict[Sequence, list[Guess]] = {}  # the better first
        self._drafted: Drafted | None = None
        self._checked: dict[Sequence, list[int]] = {}

    def add(self, sequence: Sequence) -> None:
        if self._looks_up:
            shortest = 1 if self._adapts else SHORTEST_FORCED
            self._lookups[sequence] = Lookup(self._by_length.branch(), shortest)
        if self._mtp:
            self._mtp.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        for each in (self._lookups, self._guesses, self._checked):
            each.pop(sequence, None)
        self._drafted = None
        if self._mtp:
            del self._mtp.requests[sequence]

    def propose(self, batch: Mapping[Sequence, Span]) -> dict[Sequence, list[int]]:
        """The drafts to check in this step, with pages reserved for them."""
        self._number += 1
        self._costs, self._guesses, self._drafted, self._checked = None, {}, None, {}
        if not self._most:
            return {}
        limits = {each: min(self._most, each.draft_room) for each in batch if each.decoding}
        if not limits:
            return {}
        costs = self._table(len(limits), sum(each.length for each in limits))
        self._costs = costs if len(limits) == len(batch) else None
        chances: Chances = {}
        for sequence, limit in limits.items():
            source = self._lookups.get(sequence)
            guess = source.guess(sequence.tokens, limit) if source and limit else None
            self._guesses[sequence] = [guess] if guess else []
            chances[sequence] = self._chances(guess) if guess else []
        if not (self._mtp or any(chances.values())):
            return {}

        capacity = self._backend.capacity
        room = min(
            capacity.step_tokens - sum(len(span.tokens) for span in batch.values()),
            capacity.step_outputs - sum(span.outputs for span in batch.values()),
        )
        if self._mtp and room and (counts := self._depths(self._mtp, limits, chances, costs, room)):
            self._drafted = self._draft(self._mtp, batch, counts, costs.price)
            self._prefer(self._mtp, self._drafted, chances, costs.price)
        for sequence, count in self._share(chances, costs, room).items():
            if count >= self._least and (count := self._reserve(sequence, count)):
                self._checked[sequence] = self._guesses[sequence][0].tokens[:count]
        return dict(self._checked)

    def note_step(self, seconds: float) -> None:
        if costs := self._costs:
            drafts = sum(map(len, self._checked.values()))
            if self._drafted:
                costs.note_passes(self._drafted.passes, self._drafted.seconds, drafts, seconds)
            costs.note_step(self._number, drafts, seconds)

    def settle(self, sequence: Sequence, picked: list[int]) -> tuple[Source, DraftCounts] | None:
        """Learn which tokens the step gave. Returns what to count, if it checked drafts."""
        guesses = self._guesses.get(sequence, [])
        for guess in guesses:
            outcomes = guess.settle(picked)
            if self._mtp and guess.source == "mtp":
                self._mtp.learn(sequence, outcomes)
        if not (checked := self._checked.get(sequence)):
            return None
        return guesses[0].source, DraftCounts(1, len(checked), max(len(picked) - 1, 0))

    def _table(self, sequences: int, tokens: int) -> DraftCosts:
        key = sequences, (tokens >> 12).bit_length()  # attention's share grows with depth
        if not (costs := self._tables.get(key)):
            costs = self._tables[key] = DraftCosts(sequences, sequences * self._most)
        return costs

    def _chances(self, guess: Guess, most: float = 1) -> list[float]:
        if not self._adapts:  # in falling order, so that scarce room is shared evenly
            return [1 / (depth + 1) for depth in range(len(guess.tokens))]
        return choice.hopeful([min(each, most) for each in guess.odds.running(guess.groups)])

    def _depths(
        self,
        mtp: Passes,
        limits: dict[Sequence, int],
        chances: Chances,
        costs: DraftCosts,
        room: int,
    ) -> dict[Sequence, int]:
        counts = mtp.depths(limits, chances, costs, room) if self._adapts else limits
        counts = {each: count for each, count in counts.items() if count >= self._least}
        if self._adapts and not counts:
            counts = mtp.probes(limits, chances, costs)
        return {each: got for each, count in counts.items() if (got := self._reserve(each, count))}

    def _draft(
        self, mtp: Passes, batch: Mapping[Sequence, Span], counts: dict[Sequence, int], price: float
    ) -> Drafted:
        # The layer stops where its own doubt says that going on would be in vain.
        floor = min(price / 2, 0.25) if self._adapts else 0
        try:
            return mtp.run(batch, counts, floor)
        except Exception:
            if self._adapts:  # nobody asked for the layer, so it must not fail every request
                log.warning("the MTP layer failed, so it drafts no more until a restart")
                self._mtp = None
            raise

    def _prefer(self, mtp: Passes, drafted: Drafted, chances: Chances, price: float) -> None:
        """Put the layer's guesses before the look-up's, where they are better."""

        def worth(own: list[float]) -> tuple[float, float]:
            return choice.surplus(own, price), sum(own)

        for sequence, guess in drafted.guesses.items():
            own = self._chances(guess, mtp.requests[sequence].trust)
            if worth(own) > worth(chances[sequence]):
                chances[sequence] = own
                self._guesses[sequence].insert(0, guess)
            else:
                self._guesses[sequence].append(guess)

    def _share(self, chances: Chances, costs: DraftCosts, room: int) -> dict[Sequence, int]:
        """How many of its guesses each checks."""
        ranked = choice.rank(chances)[:room]
        count = len(ranked)
        if self._adapts and ranked:
            count = len(choice.best(chances, costs, room)[1])
            if self._costs and (count or ranked[0][0] > PROMISING):
                count = costs.probe(count, len(ranked))
        order = [sequence for _, sequence in ranked[:count]]
        return {each: order.count(each) for each in chances if each in order}
