"""What the engine reports about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

from pintpot.engine.request import DraftCounts

Clock = Callable[[], float]  # in seconds


@dataclass(frozen=True)
class TierStats:
    """What the cache holds in one tier. The device's includes running requests' pages."""

    pages: int = 0
    snapshots: int = 0
    used_bytes: int = 0
    limit_bytes: int = 0  # 0 if the tier is off


@dataclass
class Totals:
    """Since the engine started. None of them ever falls."""

    requests: int = 0  # that have ended, for any reason
    prompt_tokens: int = 0  # reused ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    prompt_seconds: float = 0.0  # these two sum `Finish`'s, so concurrent requests overlap
    generation_seconds: float = 0.0
    steps: int = 0
    preemptions: int = 0
    context_shifts: int = 0
    # By proposer. Replaced whole, never changed, since other threads read it.
    drafts: Mapping[str, DraftCounts] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        counts = [each.name for each in fields(self) if each.name != "drafts"]
        drafts = dict(self.drafts)
        for name, more in other.drafts.items():
            drafts[name] = drafts.get(name, DraftCounts()) + more
        return Totals(**{x: getattr(self, x) + getattr(other, x) for x in counts}, drafts=drafts)


@dataclass(frozen=True)
class Stats:
    running: int = 0
    waiting: int = 0
    total_pages: int = 0
    active_pages: int = 0  # of the device's, those that running requests hold
    device: TierStats = field(default_factory=TierStats)
    ram: TierStats = field(default_factory=TierStats)
    disk: TierStats = field(default_factory=TierStats)
    totals: Totals = field(default_factory=Totals)
