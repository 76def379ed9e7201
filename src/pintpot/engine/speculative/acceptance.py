"""Acceptance rates: how often drafts turn out to be right, as moving averages."""

from collections.abc import Sequence

ENGINE_WINDOW, REQUEST_WINDOW = 64, 24
"""About how many outcomes a rate averages over."""

INHERITED = 4
"""A request starts from the engine's rates, as if they were this many outcomes of its own."""


class AcceptanceRates:
    """For each bucket of draft tokens, how often one is accepted if those before it are."""

    def __init__(self, priors: Sequence[float], parent: "AcceptanceRates | None" = None) -> None:
        self.rates = list(priors)
        self._parent = parent
        self._window = REQUEST_WINDOW if parent else ENGINE_WINDOW
        self._counts = [1] * len(priors)
        if parent:  # it knows no more than its parent does
            self._counts = [min(each, INHERITED) for each in parent._counts]

    def fork(self) -> "AcceptanceRates":
        """The rates of one request, whose outcomes count here too."""
        return AcceptanceRates(self.rates, self)

    def update(self, bucket: int, accepted: float) -> None:
        self._counts[bucket] = weight = min(self._counts[bucket] + 1, self._window)
        self.rates[bucket] += (accepted - self.rates[bucket]) / weight
        if self._parent:
            self._parent.update(bucket, accepted)

    def cumulative(self, buckets: Sequence[int]) -> list[float]:
        """The probability that each token is accepted together with all before it."""
        product = 1.0
        return [product := product * self.rates[bucket] for bucket in buckets]
