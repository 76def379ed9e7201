"""Chooses each step's drafts, and learns from what became of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pintpot.engine.request import Drafts, Source
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculation import choice, foresight, lookup
from pintpot.engine.speculation.choice import Chances
from pintpot.engine.speculation.costs import Costs
from pintpot.engine.speculation.foresight import Foresight
from pintpot.engine.speculation.lookup import Lookup
from pintpot.engine.speculation.odds import Guess, Odds
from pintpot.engine.speculation.options import Speculation
from pintpot.step import Backend, Span

HOPELESS = 0.05
"""A draft less likely than this is not even a candidate."""

PROBE_SHARE, PROBE_SHARE_IF_SURE = 0.003, 0.02
"""Of the time, what an MTP layer that does not pay may take to show that it would again. The second
is added in proportion to how often it is right."""

FIRST_PROBES = 0.3
"""In steps: what it may take at the start."""

SHORTEST_FORCED = 3
"""With no odds to go by, `ngram` drafts after a repeat of this many tokens."""

Reserve = Callable[[Sequence, int], int]
"""Gives a sequence pages for up to so many drafts, and says for how many."""


@dataclass(slots=True)
class Drafter:
    """One request's sources, and what they expect of the present step."""

    lookup: Lookup | None
    foresight: Foresight | None
    guesses: list[Guess] = field(default_factory=list)  # the one that is checked comes first
    checked: list[int] = field(default_factory=list)


class Speculator:
    def __init__(self, backend: Backend, options: Speculation, clock: Callable[[], float]) -> None:
        self._backend = backend
        self._clock = clock
        self._most = options.most
        self._least = options.draft_min
        self._adapts = options.kind == "auto"
        self._looks_up = options.kind in ("auto", "ngram") and self._most > 0
        wanted = options.kind in ("auto", "mtp") and self._most > 0
        self._rare = backend.rare_tokens if wanted else None
        self._by_length = Odds(lookup.PRIORS)
        self._by_depth = Odds(foresight.DEPTH_PRIORS)
        self._by_confidence = Odds(foresight.CONFIDENCE_PRIORS)
        self._drafters: dict[Sequence, Drafter] = {}
        self._tables: dict[tuple[int, int], Costs] = {}
        self._probe_credit = FIRST_PROBES

        # These describe the present step.
        self._number = 0
        self._costs: Costs | None = None  # None if its time says nothing about drafts
        self._drafts = 0
        self._passes = 0
        self._pass_seconds = 0.0
        self._refund = 0.0

    def add(self, sequence: Sequence) -> None:
        looks = sees = None
        if self._looks_up:
            looks = Lookup(self._by_length.branch(), 1 if self._adapts else SHORTEST_FORCED)
        if self._rare is not None:
            sees = Foresight(self._by_depth.branch(), self._by_confidence.branch())
        if looks or sees:
            self._drafters[sequence] = Drafter(looks, sees)

    def remove(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)

    def propose(
        self, batch: Mapping[Sequence, Span], reserve: Reserve
    ) -> dict[Sequence, list[int]]:
        """The drafts to check in this step, with pages reserved for them."""
        self._number += 1
        self._costs, self._drafts, self._passes, self._refund = None, 0, 0, 0.0
        if not self._drafters:
            return {}
        limits = {each: min(self._most, each.draft_room) for each in batch if each.decoding}
        if not limits:
            return {}
        costs = self._table(len(limits), sum(each.length for each in limits))
        self._costs = costs if len(limits) == len(batch) else None
        capacity = self._backend.capacity
        room = min(
            capacity.step_tokens - sum(len(span.tokens) for span in batch.values()),
            capacity.step_outputs - sum(span.outputs for span in batch.values()),
        )
        chances: Chances = {}
        for sequence, limit in limits.items():
            drafter = self._drafters[sequence]
            guess = drafter.lookup and limit and drafter.lookup.guess(sequence.tokens, limit)
            drafter.guesses = [guess] if guess else []
            chances[sequence] = self._chances(guess) if guess else []
        if self._rare is not None:
            self._foresee(batch, limits, chances, costs, room, reserve)

        drafts = {}
        for sequence, count in self._share(chances, costs, room).items():
            if count >= self._least and (count := reserve(sequence, count)):
                drafter = self._drafters[sequence]
                drafts[sequence] = drafter.checked = drafter.guesses[0].tokens[:count]
                self._drafts += count
        return drafts

    def note_step(self, seconds: float) -> None:
        if costs := self._costs:
            if self._passes:
                costs.note_passes(self._passes, self._pass_seconds, self._drafts, seconds)
            costs.note_step(self._number, self._drafts, seconds)

    def settle(self, sequence: Sequence, picked: list[int]) -> tuple[Source, Drafts] | None:
        """Learn which tokens a step gave. Returns what to count, if it checked drafts."""
        if not (drafter := self._drafters.get(sequence)) or not drafter.guesses:
            return None
        guesses, checked = drafter.guesses, drafter.checked
        drafter.guesses, drafter.checked = [], []
        for guess in guesses:
            outcomes = guess.settle(picked)
            if guess.source == "mtp" and drafter.foresight and outcomes:
                drafter.foresight.learn(outcomes)
                if outcomes[0]:  # a probe that is right is followed by another sooner
                    self._probe_credit += self._refund
                    self._refund = 0.0
        accepted = max(len(picked) - 1, 0)
        return (guesses[0].source, Drafts(1, len(checked), accepted)) if checked else None

    def _table(self, sequences: int, tokens: int) -> Costs:
        key = sequences, (tokens >> 12).bit_length()  # attention's share grows with depth
        if not (costs := self._tables.get(key)):
            costs = self._tables[key] = Costs(sequences, sequences * self._most)
        return costs

    def _chances(self, guess: Guess) -> list[float]:
        if not self._adapts:  # in falling order, so that scarce room is shared evenly
            return [1 / (depth + 1) for depth in range(len(guess.tokens))]
        return [chance for chance in guess.odds.running(guess.groups) if chance > HOPELESS]

    def _foresee(
        self,
        batch: Mapping[Sequence, Span],
        limits: dict[Sequence, int],
        chances: Chances,
        costs: Costs,
        room: int,
        reserve: Reserve,
    ) -> None:
        """Run the MTP layer where it promises more than the look-up, and keep the better guess."""
        price = len(limits) * costs.slope  # of checking one draft, in tokens
        counts = self._depths(limits, chances, costs, room) if self._adapts else limits
        if not (counts := {each: n for each, n in counts.items() if n and room}) and self._adapts:
            counts = self._probe(limits, chances, costs)
        if not (counts := {each: got for each, n in counts.items() if (got := reserve(each, n))}):
            return
        assert self._rare is not None
        wide = any(foresight.needs_rare(each.tokens, self._rare) for each in counts)
        spans = [each.with_drafts(batch[each], []) for each in counts]
        floor = min(price / 2, 0.25) if self._adapts else 0
        began = self._clock()
        drafts = self._backend.draft(spans, list(counts.values()), floor, wide)
        self._pass_seconds = self._clock() - began
        self._passes = max(len(draft.tokens) for draft in drafts)
        for sequence, draft in zip(counts, drafts, strict=True):
            drafter = self._drafters[sequence]
            assert drafter.foresight
            guess = drafter.foresight.guess(draft)
            own = self._chances(guess)
            if self._adapts:
                own = [min(chance, drafter.foresight.trust) for chance in own]
            theirs = chances[sequence]
            if (choice.surplus(own, price), sum(own)) > (
                choice.surplus(theirs, price),
                sum(theirs),
            ):
                chances[sequence] = own
                drafter.guesses.insert(0, guess)
            else:
                drafter.guesses.append(guess)

    def _depths(
        self,
        limits: dict[Sequence, int],
        chances: Chances,
        costs: Costs,
        room: int,
    ) -> dict[Sequence, int]:
        """How deep to draft for each, if that beats the look-up alone."""
        price, hoped, seers = len(limits) * costs.slope, dict(chances), set()
        for sequence, limit in limits.items():
            seer = self._drafters[sequence].foresight
            assert seer
            own = [chance for chance in seer.expected(limit)[:limit] if chance > HOPELESS]
            if choice.surplus(own, price + costs.mtp_pass) > choice.surplus(
                chances[sequence], price
            ):
                hoped[sequence] = own
                seers.add(sequence)
        if not seers:
            return {}
        worth, order = choice.best(hoped, costs, room, seers)
        if worth <= choice.best(chances, costs, room)[0]:
            return {}
        return {each: order.count(each) for each in limits if each in seers}

    def _probe(
        self, limits: dict[Sequence, int], chances: Chances, costs: Costs
    ) -> dict[Sequence, int]:
        could_pay = len(limits) * costs.slope + costs.mtp_pass < 1
        hope = could_pay * self._by_depth.chances[foresight.FIRST]
        share = PROBE_SHARE + hope * PROBE_SHARE_IF_SURE
        self._probe_credit = min(self._probe_credit + share, FIRST_PROBES)
        idle = [each for each, limit in limits.items() if limit and sum(chances[each]) < 1]
        if not idle or self._probe_credit < 0:
            return {}
        self._refund = could_pay * 0.75 * costs.mtp_pass
        self._probe_credit -= costs.mtp_pass
        return dict.fromkeys(idle, 1)

    def _share(self, chances: Chances, costs: Costs, room: int) -> dict[Sequence, int]:
        """How many of its guesses each checks."""
        if not any(chances.values()):
            return {}
        ranked = choice.rank(chances)[:room]
        count = len(ranked)
        if self._adapts:
            promising = sum(chance > 3 * HOPELESS for chance, _ in ranked)
            count = len(choice.best(chances, costs, room)[1])
            if self._costs and (count or promising):
                count = costs.probe(count, len(ranked))
        order = [sequence for _, sequence in ranked[:count]]
        return {each: order.count(each) for each in chances if each in order}
