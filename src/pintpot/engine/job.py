"""A request in flight: checks it, turns its logits into events, and reports its end."""

import logging
import math
import time
from array import array
from collections.abc import Callable, Collection
from contextlib import suppress

import numpy as np

from pintpot.core.candidates import Candidates, Selection
from pintpot.core.config import EngineConfig
from pintpot.core.step import Span
from pintpot.engine.context_shift import History, kept_tokens, shift
from pintpot.engine.images import SequenceImages
from pintpot.engine.pool import Ids
from pintpot.engine.reports import summary
from pintpot.engine.request import DraftCounts, Event, Finish, PromptScores, Reason, Request, Token
from pintpot.engine.sampling import Logits, Sampler
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Totals
from pintpot.errors import ContextOverflowError, RequestError

log = logging.getLogger(__name__)

OnEvent = Callable[[Event], object]


class Job:
    def __init__(
        self, request: Request, emit: OnEvent, config: EngineConfig, vocab_size: int, banned: Ids
    ) -> None:
        length, ctx_size = len(request.prompt), config.ctx_size
        if length == 0:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if length >= ctx_size and (not config.context_shift or request.scores_prompt):
            raise ContextOverflowError(length, ctx_size)
        tokens = _token_ids("The prompt", request.prompt, vocab_size)
        _token_ids("logit_bias", request.sampling.logit_bias, vocab_size)
        boundaries = sorted({int(each) for each in request.boundaries if 0 < each < length})
        images = SequenceImages(request.images)
        images.check(length)
        if any(image.tokens >= ctx_size for image in images.all):
            raise ContextOverflowError(length, ctx_size)
        images.hash_into(tokens)
        history = History(tokens, boundaries, images)

        self._ctx_size = ctx_size
        self._kept = kept_tokens(config.keep, history, ctx_size)
        self._truncated = length >= ctx_size
        if self._truncated:
            history = shift(history, self._kept, ctx_size)
            if history.images.needed < images.needed:
                raise ContextOverflowError(length, ctx_size)
        prompt = history.tokens
        if self._truncated:
            log.info("a prompt of %d tokens is cut to %d, to fit the context", length, len(prompt))
        room = math.inf if config.context_shift else ctx_size - len(prompt)
        self._max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)
        self._generated = 0
        self._prompt_length = len(prompt)
        self._prefilled = 0

        # A cached prefix has no logits.
        use_cache = request.use_cache and not (request.scores_prompt or request.pooler)
        self.sequence = Sequence(history, self._room(len(prompt)), use_cache, self._max_tokens > 0)
        self.sequence.scoring = request.scores_prompt
        self.sequence.pooler = request.pooler
        self._scores = [Token(int(prompt[0]))]
        self.totals = Totals()  # the engine puts its own here
        self.cancelled = False  # the one field that other threads write
        self.ended = False
        self.bad_request = False
        self.guessed = True  # whether the back end's guess was its last token
        self._stop_tokens = request.stop_tokens
        self._top_logprobs = request.top_logprobs
        self._on_event = emit
        seen = prompt[prompt >= 0] if images.all else prompt  # images are not penalised
        self._sampler = Sampler(
            request.sampling, seen, banned, vocab_size, request.logits_processor
        )
        self._drafts: dict[str, DraftCounts] = {}
        self._prompt_seconds = 0.0
        self._first_token_at: float | None = None
        self._last_token_at = 0.0

    @property
    def fills_context(self) -> bool:
        return self.sequence.length == self._ctx_size

    def note_progress(self) -> None:
        """Call it before the sequence gives back its memory, which resets `computed`."""
        self._prefilled = max(self._prefilled, min(self.sequence.computed, self._prompt_length))

    def score_prompt(self, rows: Logits) -> Logits:
        """`rows` follow each token just computed. Returns the one to sample from, if any."""
        sequence = self.sequence
        for place, row in enumerate(rows, sequence.computed - len(rows) + 1):
            if place == len(self._scores) < self._prompt_length:  # not again, after pre-emption
                token = int(sequence.tokens[place])
                self._scores.append(self._sampler.score(row, token, self._top_logprobs or 1))
        if sequence.prefilling:
            return rows[:0]
        sequence.scoring = False
        self._emit(PromptScores(self._scores))
        return rows[len(rows) - sequence.wants_logits :]

    @property
    def needs_logits(self) -> bool:
        if self.sequence.pooler:
            return True
        return not self._sampler.rules or bool(self._top_logprobs) or self.sequence.scoring

    @property
    def restricted(self) -> bool:
        """Whether its next token is held to a format."""
        return self._sampler.restricted

    def with_top_k(self, span: Span, drafts: list[int]) -> Span:
        if self._top_logprobs or self.sequence.scoring or not span.outputs:
            return span
        return self._sampler.with_top_k(span, drafts)

    def selection(self, drafts: list[int], follows: bool = False) -> Selection:
        """Only unless it `needs_logits`."""
        return self._sampler.selection(drafts, follows)

    def sample(self, output: Logits | Candidates) -> int:
        if isinstance(output, Candidates):
            token = self._sampler.sample_among(output)
            self.guessed = token.id == output.guess
        else:
            token = self._sampler.sample(output, self._top_logprobs)
        self.sequence.append(token.id)
        now = time.perf_counter()
        if self._first_token_at is None:
            self._first_token_at = now
            self._count_prompt(now)
        else:
            self.totals.generation_seconds += now - self._last_token_at
        self._last_token_at = now
        self._generated += 1
        self.totals.generated_tokens += 1
        self._emit(token)
        return token.id

    def count_drafts(self, name: str, drafts: DraftCounts) -> None:
        self._drafts[name] = self._drafts.get(name, DraftCounts()) + drafts
        self.totals.drafts = {**self.totals.drafts, name: self.totals.drafts[name] + drafts}

    def stop_reason(self) -> Reason | None:
        """Its finish reason, if it has met a stop token or its limit."""
        sequence = self.sequence
        if sequence.prefilling:
            return None
        if self._generated and int(sequence.tokens[-1]) in self._stop_tokens:
            return "stop"
        return "length" if self._generated == self._max_tokens else None

    def shift(self) -> None:
        """Start again from a shorter history. Its sequence must not be running."""
        sequence = self.sequence
        history = shift(sequence.history, self._kept, self._ctx_size)
        log.info("the context shifts: %d tokens are dropped", sequence.length - len(history.tokens))
        sequence.restart(history, self._room(len(history.tokens)))
        self._truncated = True
        self.totals.context_shifts += 1

    def finish(self, reason: Reason, error: str | None = None) -> None:
        first = self._first_token_at
        if first is None:
            self._count_prompt(time.perf_counter())
        self.totals.requests += 1
        self.ended = True
        finish = Finish(
            reason,
            prompt_tokens=self._prompt_length,
            cached_tokens=self.sequence.cached_tokens,
            generated_tokens=self._generated,
            prompt_seconds=self._prompt_seconds,
            generation_seconds=0.0 if first is None else self._last_token_at - first,
            error=error,
            truncated=self._truncated,
            bad_request=self.bad_request,
            drafts=self._drafts,
        )
        log.info("%s", summary(finish, self.sequence.reuse, self._prefilled))
        self._emit(finish)

    def _room(self, length: int) -> int:
        return int(min(self._ctx_size - length, self._max_tokens - self._generated))

    def _count_prompt(self, now: float) -> None:
        self.note_progress()
        if self.sequence.admitted_at is not None:
            self._prompt_seconds = now - self.sequence.admitted_at
        self.totals.prompt_tokens += self._prefilled
        self.totals.cached_tokens += self.sequence.cached_tokens
        self.totals.prompt_seconds += self._prompt_seconds

    def _emit(self, event: Event) -> None:
        try:
            self._on_event(event)
        except BaseException:  # even SystemExit: it would end the thread that all requests share
            log.exception("a request's callback failed, so the request is cancelled")
            self.cancelled = True


def _token_ids(owner: str, values: Collection[int] | Ids, vocab_size: int) -> Ids:
    # `array` checks a full context's types in a few milliseconds, and a loop in fifty.
    with suppress(TypeError, OverflowError):
        ready = isinstance(values, np.ndarray) and values.dtype == np.int32 and values.ndim == 1
        ids = np.array(values if ready else array("i", list(values)), np.int32)
        if ids.min(initial=0) >= 0 and ids.max(initial=0) < vocab_size:
            return ids
    bad = next(v for v in values if not (isinstance(v, int | np.integer) and 0 <= v < vocab_size))
    raise RequestError(
        f"{owner} holds token id {bad!r}, but this model's ids are 0 to {vocab_size - 1}."
    )
