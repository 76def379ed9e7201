"""What drafts cost on this machine, in steps without any, for one size of batch and depth.

Only neighbouring steps are compared, so a machine whose speed drifts does not mislead it.
"""

import math
from collections import deque
from itertools import accumulate

TOKEN_PRIOR = 0.3
"""What a second token adds to a step, until that is measured."""

PASS_PRIOR = 0.15
"""The same for one pass of the MTP layer."""

STEADY = 0.125
"""The least weight of a new measurement."""

FIRST_PROBE, RAREST_PROBE = 4, 64
"""In steps that had drafts to choose from."""


class Costs:
    def __init__(self, sequences: int, most: int) -> None:
        self._sequences = sequences
        self._prior_slope = TOKEN_PRIOR / (1 + TOKEN_PRIOR * (sequences - 1))
        self.steps = [1 + self._prior_slope * drafts for drafts in range(most + 1)]
        self.mtp_pass = PASS_PRIOR
        self._measured: dict[int, tuple[float, int]] = {}  # a cost, and how often it was measured
        self._met: set[int] = set()
        self._last: tuple[int, int, float] | None = None  # a step's number, drafts and seconds
        self._passes = deque([PASS_PRIOR] * 2, maxlen=5)
        self._probes = 0
        self._until_probe = FIRST_PROBE

    @property
    def slope(self) -> float:
        """What one draft adds, over the first few."""
        drafts = min(3, len(self.steps) - 1)
        return (self.steps[drafts] - 1) / drafts

    def probe(self, best: int, available: int) -> int:
        """How many drafts to check: mostly `best`, and now and then another, to time it."""
        self._until_probe -= 1
        if self._until_probe > 0:
            return best
        self._probes += 1
        self._until_probe = min(FIRST_PROBE + self._probes**2, RAREST_PROBE)
        others = [each for each in (0, best + 1, best - 1) if 0 <= each <= available]
        others = [each for each in others if each != best]
        return others[self._probes % len(others)] if others else best

    def note_step(self, number: int, drafts: int, seconds: float) -> None:
        last, self._last = self._last, (number, drafts, seconds)
        if drafts not in self._met:  # a GPU records and compiles a shape when it first meets it
            self._met.add(drafts)
            self._last = None
        elif last and last[0] == number - 1 and last[1] != drafts and min(seconds, last[2]) > 0:
            (fewer, quick), (more, slow) = sorted([last[1:], (drafts, seconds)])
            self._compare(fewer, more, slow / quick)

    def note_passes(self, passes: int, seconds: float, drafts: int, step_seconds: float) -> None:
        """`drafts` and `step_seconds` are those of the step that followed."""
        if step_seconds > 0:
            self._passes.append(seconds / passes / step_seconds * self.steps[drafts])
            self.mtp_pass = sorted(self._passes)[(len(self._passes) - 1) // 2]

    def _compare(self, fewer: int, more: int, ratio: float) -> None:
        # Beyond these bounds, something else has held one of the two steps up.
        ratio = min(max(ratio, 0.9), 1.1 * (self._sequences + more) / (self._sequences + fewer))
        error = math.log(ratio * self.steps[fewer] / self.steps[more])
        counts = {each: self._measured.get(each, (0, 0))[1] for each in (fewer, more) if each}
        doubts = {each: max(1 / (count + 1.5), STEADY) for each, count in counts.items()}
        for each, doubt in doubts.items():
            change = error * doubt / max(1, sum(doubts.values())) * (1 if each == more else -1)
            self._measured[each] = self.steps[each] * math.exp(change), counts[each] + 1
        self._fill()

    def _fill(self) -> None:
        """Counts never measured lie on the line through those that were, and none costs more
        than a larger one, so that one bad measurement cannot rule a count out for good."""
        added = sum(cost - 1 for cost, _ in self._measured.values())
        slope = max(added / sum(self._measured), 0)
        steps = [
            max(1.0, self._measured.get(drafts, (1 + slope * drafts, 0))[0])
            for drafts in range(len(self.steps))
        ]
        self.steps = list(accumulate(reversed(steps), min))[::-1]
