"""What drafts cost on this machine, in steps without any, for one size of batch and depth.

A step is compared only with plain ones just before it, so a drift in speed does not mislead.
"""

from collections import deque
from itertools import accumulate
from statistics import median, median_low

TOKEN_PRIOR = 0.3
"""What a second token adds to a step, until that is measured."""

PASS_PRIOR = 0.15
"""The same for one pass of the MTP layer."""

SAMPLES = 5
SURE = 3
"""The median of this many samples is not misled by one stalled step."""

FRESH = 12
"""For how many steps a plain one serves as the measure."""

FIRST_PROBE, RAREST_PROBE = 3, 64
"""In steps that had drafts to choose from."""


class DraftCosts:
    def __init__(self, sequences: int, most: int) -> None:
        self._sequences = sequences
        slope = TOKEN_PRIOR / (1 + TOKEN_PRIOR * (sequences - 1))
        self.steps = [1 + slope * drafts for drafts in range(most + 1)]  # by their drafts
        self.mtp_pass = PASS_PRIOR
        self._samples: dict[int, deque[float]] = {}
        self._passes = deque([PASS_PRIOR], SAMPLES)
        self._plain: deque[tuple[int, float]] = deque(maxlen=3)  # steps' numbers and seconds
        self._compared: set[int] = set()  # with the latest plain step
        self._probes = 0
        self._until_probe = FIRST_PROBE

    @property
    def price(self) -> float:
        """Of checking one of the first few drafts: the tokens that plain steps give meanwhile."""
        drafts = min(3, len(self.steps) - 1)
        return self._sequences * (self.steps[drafts] - 1) / drafts

    def probe(self, best: int, available: int) -> int:
        """How many drafts to check: mostly `best`, but now and then none and then one more."""
        self._until_probe -= 1
        if self._until_probe:
            return 0 if self._until_probe == 1 else best
        self._probes += 1
        self._until_probe = min(FIRST_PROBE + self._probes**2, RAREST_PROBE)
        return min(best + 1, available)

    def note_step(self, number: int, drafts: int, seconds: float) -> None:
        if not drafts:
            self._plain.append((number, seconds))
            self._compared.clear()
        elif drafts not in self._samples:  # a GPU records a shape when it first meets it
            self._samples[drafts] = deque(maxlen=SAMPLES)
        elif drafts not in self._compared:
            # Other work only ever slows a step down, so the quickest is the truest.
            plain = min((took for at, took in self._plain if number - at <= FRESH), default=0)
            if plain > 0:
                ceiling = 1.1 * (1 + drafts / self._sequences)
                self._samples[drafts].append(min(max(seconds / plain, 1), ceiling))
                self._compared.add(drafts)
                self._fill()

    def note_passes(self, passes: int, seconds: float, drafts: int, step_seconds: float) -> None:
        """`drafts` and `step_seconds` are those of the step that followed."""
        if step_seconds > 0:
            self._passes.append(seconds / passes / step_seconds * self.steps[drafts])
            self.mtp_pass = median_low(self._passes)

    def _fill(self) -> None:
        """Counts that were never measured lie on a line through the rest."""
        known = {drafts: median(each) for drafts, each in self._samples.items() if each}
        slope = (sum(known.values()) - len(known)) / sum(known)
        steps = [known.get(drafts, 1 + slope * drafts) for drafts in range(len(self.steps))]
        # One lucky sample of a rare count must not make all the smaller ones look cheap.
        floor = 1.0
        for drafts, cost in enumerate(steps):
            if len(self._samples.get(drafts, ())) >= SURE:
                floor = cost
            steps[drafts] = max(cost, floor)
        # None costs more than a larger one, or bad luck could rule it out for good.
        self.steps = list(accumulate(reversed(steps), min))[::-1]
