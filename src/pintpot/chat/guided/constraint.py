"""One answer's progress through a grammar, and the tokens that it allows next."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

log = logging.getLogger(__name__)


class _Mask(NamedTuple):
    """Nearly always a few tokens are allowed, or all but a few. Only the few are listed."""

    bits: bytes
    ids: NDArray[np.intp]
    allows: bool  # whether `ids` are the allowed ones


_ALLOW_ALL = _Mask(b"", np.zeros(0, np.intp), allows=False)


MAX_DIGITS = 32  # in a row, in a JSON number


class DigitLimiter:
    """Ends a JSON number at `MAX_DIGITS`, since a model can write digits for ever."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self.continues = np.array([token[:1].isdigit() for token in tokens])
        self.quote = tokens.index(b'"') if b'"' in tokens else -1

    def run_after(self, run: int, token: int) -> int:
        data = self.tokens[token]
        return run + len(data) if data.isdigit() else len(data) - len(data.rstrip(b"0123456789"))

    def without_digits(self, mask: _Mask) -> _Mask:
        """The mask without digits, unless they are in a string or nothing else can come."""
        others = mask.ids[~self.continues[mask.ids]] if mask.allows else mask.ids[:0]
        return _Mask(b"", others, True) if others.size and self.quote not in others else mask


class MaskThread:
    """Computes masks in the background until it is collected. An executor's futures are slower."""

    def __init__(self) -> None:
        tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.submit = tasks.put

        def work() -> None:
            for task in iter(tasks.get, None):
                with suppress(Exception):  # whoever needs its result will try it again
                    task()
                del task  # it refers to this object, which could then never be collected

        def end() -> None:
            tasks.put(None)
            if thread is not threading.current_thread():
                thread.join(1)  # Python must not exit while it is inside llguidance

        thread = threading.Thread(target=work, name="pintpot-grammar", daemon=True)
        thread.start()
        weakref.finalize(self, end)


class Constraint:
    """One answer's grammar matcher. If llguidance fails, the rest is unconstrained.

    A mask can take 3 ms, so `mask_thread` computes the next one while the model runs its step.
    """

    def __init__(
        self, matcher: LLMatcher, mask_thread: MaskThread, digits: DigitLimiter | None
    ) -> None:
        """With `digits`, its numbers are bounded."""
        self._digits = digits
        self._run = 0  # of digits, at the end of the text
        self._matcher = matcher.deep_copy()
        self._mask_thread = mask_thread
        self._failed = False
        self._mask: _Mask | None = None
        self._pending: int | None = None  # a token that the matcher has yet to take
        self._lock = threading.Lock()

    @property
    def complete(self) -> bool:
        """Whether only the end can follow."""
        self._catch_up()
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> "Constraint":
        self._catch_up()
        return Constraint(self._matcher, self._mask_thread, self._digits)

    def after(self, tokens: list[int]) -> "Constraint":
        """A copy that has taken these tokens, if they fit."""
        copy = self.copy()
        if tokens and copy._matcher.validate_tokens(tokens) == len(tokens):
            copy._matcher.consume_tokens(tokens)
        return copy

    def restrict(self, logits: NDArray[np.float32]) -> None:
        self._catch_up()
        mask = self._mask or self._compute_mask()
        if self._digits and self._run >= MAX_DIGITS:
            mask = self._digits.without_digits(mask)
        _, ids, allows = mask
        ids = ids[: ids.searchsorted(len(logits))]  # the bits are padded to a whole word
        if allows:
            allowed = logits[ids]
            logits.fill(-np.inf)
            logits[ids] = allowed
        else:
            logits[ids] = -np.inf

    def accept(self, token: int) -> None:
        self._catch_up()
        if self._digits:
            self._run = self._digits.run_after(self._run, token)
        if not self._failed:
            self._pending = token
            self._mask_thread.submit(self._catch_up)

    def _catch_up(self) -> None:
        """Consumes the pending token, on whichever thread gets here first."""
        with self._lock:
            if self._pending is not None:
                self._matcher.consume_token(self._pending)
                self._compute_mask()
                self._pending = None

    def _compute_mask(self) -> _Mask:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._failed, self._mask = True, _ALLOW_ALL
            reason = self._matcher.get_error().partition("\n")[0]
            log.warning("The rest of an answer is not held to its format: %.200s", reason)
        elif not self._mask or bits != self._mask.bits:  # within a string, most are the same
            allowed = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)
            few = 2 * np.count_nonzero(allowed) < len(allowed)
            self._mask = _Mask(bits, np.flatnonzero(allowed if few else ~allowed), bool(few))
        return self._mask
