"""A request in flight: checks it, turns its logits into events, and reports its end."""

import logging
import time
from collections.abc import Callable

import numpy as np

from pintpot.engine.pool import Ids
from pintpot.engine.request import Event, Finish, Reason, Request
from pintpot.engine.sampling import Logits, Sampler
from pintpot.engine.sequence import Sequence
from pintpot.errors import ContextOverflowError, RequestError

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        request: Request,
        on_event: Callable[[Event], object],
        ctx_size: int,
        vocab_size: int,
        banned: Ids,
    ) -> None:
        if len(request.prompt) == 0:
            raise RequestError("The prompt is empty. Give it at least one token.")
        room = ctx_size - len(request.prompt)
        if room < 1:
            raise ContextOverflowError(len(request.prompt), ctx_size)
        prompt = _token_ids("The prompt", list(request.prompt), vocab_size)
        _token_ids("logit_bias", list(request.sampling.logit_bias), vocab_size)
        max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)

        self.sequence = Sequence(prompt, max_tokens, request.use_cache)
        self.cancelled = False  # the one field that other threads write
        self._request = request
        self._on_event = on_event
        self._sampler = Sampler(request.sampling, prompt, banned, vocab_size, request.guide)
        self._first_token_at: float | None = None
        self._last_token_at = 0.0

    def sample(self, logits: Logits) -> None:
        token = self._sampler.sample(logits, self._request.top_logprobs)
        self.sequence.append(token.id)
        self._last_token_at = time.perf_counter()
        if self._first_token_at is None:
            self._first_token_at = self._last_token_at
        self._emit(token)

    def outcome(self) -> Reason | None:
        """Why it has ended by itself, if it has."""
        sequence = self.sequence
        if sequence.generated and int(sequence.tokens[-1]) in self._request.stop_tokens:
            return "stop"
        if sequence.generated == sequence.max_tokens and not sequence.prefilling:
            return "length"
        return None

    def finish(self, reason: Reason, error: str | None = None) -> None:
        sequence, first = self.sequence, self._first_token_at
        prompt_end = time.perf_counter() if first is None else first
        admitted = prompt_end if sequence.admitted_at is None else sequence.admitted_at
        finish = Finish(
            reason,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached_tokens,
            generated_tokens=sequence.generated,
            prompt_seconds=prompt_end - admitted,
            generation_seconds=0.0 if first is None else self._last_token_at - first,
            error=error,
        )
        self._emit(finish)

    def _emit(self, event: Event) -> None:
        try:
            self._on_event(event)
        except BaseException:  # even SystemExit: it would end the thread that all requests share
            log.exception("a request's callback failed, so the request is cancelled")
            self.cancelled = True


def _token_ids(owner: str, values: list[int], vocab_size: int) -> Ids:
    for value in values:
        if not (isinstance(value, (int, np.integer)) and 0 <= value < vocab_size):
            raise RequestError(
                f"{owner} holds token id {value!r}, but this model's ids are 0 to {vocab_size - 1}."
            )
    return np.array(values, np.int32)
