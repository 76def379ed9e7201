"""One answer's progress through a grammar, and the tokens that it allows next."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable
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


_FREE = _Mask(b"", np.zeros(0, np.intp), allows=False)


class Helper:
    """A thread that lasts as long as this does. An executor's futures are too slow for this."""

    def __init__(self) -> None:
        tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.offer = tasks.put

        def work() -> None:
            for task in iter(tasks.get, None):
                with suppress(Exception):  # whoever needs its result will try it again
                    task()
                del task  # it leads back to this helper

        def end() -> None:
            tasks.put(None)
            if thread is not threading.current_thread():
                thread.join(1)  # Python must not exit while it is inside llguidance

        thread = threading.Thread(target=work, name="pintpot-grammar", daemon=True)
        thread.start()
        weakref.finalize(self, end)


class Constraint:
    """If llguidance gives up, it constrains no more.

    A mask can take 3 ms, so `helper` works out the next one while the model runs its step.
    """

    def __init__(self, matcher: LLMatcher, helper: Helper) -> None:
        self._matcher = matcher.deep_copy()
        self._helper = helper
        self._failed = False
        self._mask: _Mask | None = None
        self._unread: int | None = None  # a token that the matcher has yet to take
        self._reading = threading.Lock()

    @property
    def complete(self) -> bool:
        """Whether only the end can follow."""
        self._catch_up()
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> "Constraint":
        self._catch_up()
        return Constraint(self._matcher, self._helper)

    def after(self, tokens: list[int]) -> "Constraint":
        """A copy that has taken these tokens, if they fit."""
        copy = self.copy()
        if tokens and copy._matcher.validate_tokens(tokens) == len(tokens):
            copy._matcher.consume_tokens(tokens)
        return copy

    def restrict(self, logits: NDArray[np.float32]) -> None:
        self._catch_up()
        _, ids, allows = self._mask or self._find_mask()
        ids = ids[: ids.searchsorted(len(logits))]  # the bits are padded to a whole word
        if allows:
            allowed = logits[ids]
            logits.fill(-np.inf)
            logits[ids] = allowed
        else:
            logits[ids] = -np.inf

    def accept(self, token: int) -> None:
        self._catch_up()
        if not self._failed:
            self._unread = token
            self._helper.offer(self._catch_up)

    def _catch_up(self) -> None:
        """On whichever thread comes first: between the tokens of one step, the caller's."""
        with self._reading:
            if self._unread is not None:
                self._matcher.consume_token(self._unread)
                self._find_mask()
                self._unread = None

    def _find_mask(self) -> _Mask:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._failed, self._mask = True, _FREE
            reason = self._matcher.get_error().partition("\n")[0]
            log.warning("The rest of an answer is not held to its format: %.200s", reason)
        elif not self._mask or bits != self._mask.bits:  # within a string, most are the same
            allowed = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)
            few = 2 * np.count_nonzero(allowed) < len(allowed)
            self._mask = _Mask(bits, np.flatnonzero(allowed if few else ~allowed), bool(few))
        return self._mask
