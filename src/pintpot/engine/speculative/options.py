"""What the operator chooses about speculation."""

from dataclasses import dataclass
from typing import Literal

from pintpot.core.step import SHORT_SPAN

MAX_DRAFTS = SHORT_SPAN - 1
"""With the token before them they make a short span, which rounds as single tokens do."""


@dataclass(frozen=True)
class Speculation:
    """`auto` drafts only what pays. A named source drafts all it can, whatever that costs."""

    kind: Literal["auto", "none", "ngram", "mtp"] = "auto"
    draft_max: int | None = None  # lowered to MAX_DRAFTS; by default that, or 3 for `mtp`
    draft_min: int = 0  # a shorter draft is dropped; lowered to MAX_DRAFTS too

    @property
    def least(self) -> int:
        return max(1, min(self.draft_min, MAX_DRAFTS))

    @property
    def most(self) -> int:
        """Drafts for one request in one step."""
        if self.kind == "none":
            return 0
        if self.draft_max is None:
            return max(3, self.least) if self.kind == "mtp" else MAX_DRAFTS
        return max(0, min(self.draft_max, MAX_DRAFTS))
