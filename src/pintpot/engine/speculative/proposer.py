"""The contract between the speculator and a proposer, which is a source of draft tokens."""

from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from pintpot.core.config import SpeculationConfig
from pintpot.core.step import Backend, Span
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.acceptance import AcceptanceRates
from pintpot.engine.speculative.costs import DraftCosts
from pintpot.engine.speculative.draft_length import Probabilities
from pintpot.engine.stats import Clock

Reserve = Callable[[Sequence, int], int]
"""Gives a sequence pages for up to so many draft tokens, and says for how many."""


@dataclass(slots=True)
class DraftContext:
    """The step that is about to run. A proposer changes none of it."""

    batch: Mapping[Sequence, Span]
    limits: dict[Sequence, int]  # the longest draft for each decoding sequence, which may be 0
    budget: int  # how many draft tokens the whole step has room for
    best: Probabilities  # of the best drafts from the proposers before this one
    costs: DraftCosts
    reserve: Reserve  # call it before a draft model writes to a sequence's pages


@dataclass(slots=True)
class Proposal:
    """The tokens that a proposer expects to follow one sequence."""

    tokens: list[int]
    buckets: abc.Sequence[int]  # each token's, in `rates`
    rates: AcceptanceRates  # the speculator updates them
    ceiling: float = 1  # no token counts as likelier than this
    pass_seconds: float | None = None  # what one depth took for the whole batch, if a model ran


class Proposer(Protocol):
    """To add one, write a module beside this and list its class in `speculator.PROPOSERS`.

    It runs on the engine's thread. Wrong drafts cost only time. If it raises, the step fails.
    """

    name: str  # in --spec-type, the metrics and `DraftCosts.passes`

    def __init__(self, backend: Backend, config: SpeculationConfig, clock: Clock) -> None: ...

    def add(self, sequence: Sequence) -> None:
        """A request has been queued."""

    def remove(self, sequence: Sequence) -> None:
        """It has ended. Pre-emption does not count."""

    def propose(self, context: DraftContext) -> dict[Sequence, Proposal]:
        """Drafts for any of `context.limits`. A step verifies the start of the best one, or none.

        Under `auto`, costly drafts should be made only where they may beat `context.best`.
        """

    def observe(self, sequence: Sequence, outcomes: list[bool]) -> None:
        """Whether each proposed token was right, up to the first that was not."""
