"""What drafts cost on this machine, for one size of batch and depth. The unit is a plain step.

A step is compared only with plain ones just before it, so a drift in speed does not mislead.
"""

from collections import defaultdict, deque
from itertools import accumulate
from statistics import median, median_low

TOKEN_PRIOR = 0.3  # what a second token adds to a step, until that is measured
PASS_PRIOR = 0.15  # the same for one pass of a draft model
SAMPLES = 5
MIN_SAMPLES = 3  # the median of this many is not misled by one stalled step
BASELINE_STEPS = 12  # for how many steps a plain one serves as the baseline
MIN_PROBE_GAP, MAX_PROBE_GAP = 3, 64  # in steps that had drafts to choose from


class DraftCosts:
    def __init__(self, sequences: int, max_drafts: int) -> None:
        self._sequences = sequences
        slope = TOKEN_PRIOR / (1 + TOKEN_PRIOR * (sequences - 1))
        self._set_steps([1 + slope * drafts for drafts in range(max_drafts + 1)])
        self.passes: dict[str, float] = defaultdict(lambda: PASS_PRIOR)  # by proposer
        self._samples: dict[int, deque[float]] = {}
        self._pass_samples: dict[str, deque[float]] = {}
        self._plain: deque[tuple[int, float]] = deque(maxlen=3)  # steps' numbers and seconds
        self._compared: set[int] = set()  # with the latest plain step
        self._probes = 0
        self._until_probe = MIN_PROBE_GAP

    def probe(self, best: int, available: int) -> int:
        """How many drafts to verify: mostly `best`, but now and then none and then one more."""
        self._until_probe -= 1
        if self._until_probe:
            return 0 if self._until_probe == 1 else best
        self._probes += 1
        self._until_probe = min(MIN_PROBE_GAP + self._probes**2, MAX_PROBE_GAP)
        return min(best + 1, available)

    def observe_step(self, number: int, drafts: int, seconds: float) -> None:
        if not drafts:
            self._plain.append((number, seconds))
            self._compared.clear()
        elif drafts not in self._samples:  # a GPU records a shape when it first meets it
            self._samples[drafts] = deque(maxlen=SAMPLES)
        elif drafts not in self._compared:
            # Other work only ever slows a step down, so the quickest is the truest.
            recent = (took for at, took in self._plain if number - at <= BASELINE_STEPS)
            if (plain := min(recent, default=0)) > 0:
                ceiling = 1.1 * (1 + drafts / self._sequences)
                self._samples[drafts].append(min(max(seconds / plain, 1), ceiling))
                self._compared.add(drafts)
                self._interpolate()

    def observe_pass(self, name: str, seconds: float, drafts: int, step_seconds: float) -> None:
        """`drafts` and `step_seconds` are those of the step that followed."""
        if step_seconds > 0:
            samples = self._pass_samples.setdefault(name, deque([PASS_PRIOR], SAMPLES))
            samples.append(seconds / step_seconds * self.steps[drafts])
            self.passes[name] = median_low(samples)

    def _set_steps(self, steps: list[float]) -> None:
        self.steps = steps  # by how many draft tokens they verify
        # For each of the first few draft tokens, the tokens that plain steps would give meanwhile.
        drafts = min(3, len(steps) - 1)
        self.token = self._sequences * (steps[drafts] - 1) / drafts

    def _interpolate(self) -> None:
        """Counts that were never measured lie on a line through the rest."""
        known = {drafts: median(each) for drafts, each in self._samples.items() if each}
        slope = (sum(known.values()) - len(known)) / sum(known)
        steps = [known.get(drafts, 1 + slope * drafts) for drafts in range(len(self.steps))]
        # One lucky sample of a rare count must not make all the smaller ones look cheap.
        floor = 1.0
        for drafts, cost in enumerate(steps):
            if len(self._samples.get(drafts, ())) >= MIN_SAMPLES:
                floor = cost
            steps[drafts] = max(cost, floor)
        # None costs more than a larger one, or bad luck could rule it out for good.
        self._set_steps(list(accumulate(reversed(steps), min))[::-1])
