"""The contract of a back end that samples, and so sends a few tokens in place of a row of logits.

It applies biases and penalties, finds the best few tokens, and draws one: its guess. The engine has
the last word, because only it knows the grammar. The next step can start from the guess meanwhile.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pintpot.core.step import Span

MAX_CANDIDATES, MAX_BIASES, MAX_WINDOW = 64, 512, 1024

GUESS = -1
"""In `Selection.history`: the guess of the step that this one follows."""


class Rules(NamedTuple):
    """One request's settings, in the order that they apply."""

    limit: int  # ids from here on are banned
    biased: NDArray[np.int32]  # distinct, and at most MAX_BIASES
    bias: NDArray[np.float32]  # -inf bans
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    candidates: int  # how many to send: at most MAX_CANDIDATES, and at most `limit`
    top_k: int  # from 1 to `candidates`
    top_p: float
    min_p: float
    temperature: float  # above 0


class Selection(NamedTuple):
    """How to sample one span's outputs."""

    rules: Rules
    # The last output's penalties count the last `window` of these. Each output before it looks
    # back from one token earlier.
    history: Sequence[int]
    window: int  # at most MAX_WINDOW
    uniform: float  # from 0 to below 1: it draws the guess


class Candidates(NamedTuple):
    """One output's best tokens, in order. Of equals, the lowest id comes first."""

    ids: NDArray[np.int32]
    logits: NDArray[np.float32]  # after biases and penalties; a NaN counts as +inf
    guess: int  # one of `ids`
    # Slowly reads all the logits after biases and penalties. From the limit on, they mean nothing.
    read_row: Callable[[], NDArray[np.float32]]


QueuedStep = Callable[[], list[Candidates]]
"""Waits for a step's outputs, in the order of its spans.

It and they are valid until another step or a draft starts, other than the one that follows it.
"""


@runtime_checkable
class SamplingBackend(Protocol):
    """What a `step.Backend` may also have."""

    samples: bool  # whether the rest may be called

    def enable_overlap(self) -> int:
        """Prepare for `follows`. Returns how many spans such a step may have: none, with MTP."""

    def queue(
        self, spans: Sequence[Span], selections: Sequence[Selection | None], follows: bool = False
    ) -> QueuedStep:
        """As `Backend.step`, but it may return at once. Only a span with no outputs has None.

        For every other call, the step counts as done. If it `follows`, its tokens are the guesses
        of the last queued step, whatever its spans say. Both steps then have the same sequences in
        the same order, with one token and one output each.
        """


def if_sampling(backend: object) -> SamplingBackend | None:
    return backend if isinstance(backend, SamplingBackend) and backend.samples else None
