"""Samples each token as llama-server does: bias, penalties, top-k, top-p, min-p, temperature.

The passes over the vocabulary are native, and none sorts it: see `native/sampling/row_sampler.h`.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.core.step import Span
from pintpot.engine.pool import Ids
from pintpot.engine.request import LogitsProcessor, Sampling, Token
from pintpot.errors import IF_DAMAGED, ModelError, RequestError

Logits = NDArray[np.float32]

MAX_BIAS = 1e20  # leaves room for penalties and temperature within float32
MIN_TEMPERATURE = 1e-6  # lower ones are greedy in effect, and dividing by them could overflow
MAX_WINDOW = 2**31  # a penalty window that no request outgrows
MAX_TOP_K, MAX_ADJUSTED = 256, 2048  # past these, a back end might as well score every token


class Sampler:
    """One request's random stream and penalty window.

    Each token takes one random number, so drafts have no say in what a seed gives.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Ids,
        banned: Ids,
        vocab_size: int,
        processor: LogitsProcessor | None = None,
        instruction_set: str | None = None,
    ) -> None:
        self._processor = processor
        self._random = np.random.default_rng(
            None if sampling.seed is None else int(sampling.seed) % 2**64
        ).random
        biased = np.fromiter(sampling.logit_bias, np.int32)
        bias = np.fromiter(sampling.logit_bias.values(), np.float64)
        banned = np.union1d(banned, biased[bias == -np.inf]).astype(np.int32)
        if len(banned) == vocab_size:
            raise RequestError("logit_bias bans every token. Leave at least one.")
        plain = replace(
            sampling,
            temperature=sampling.temperature if sampling.temperature >= MIN_TEMPERATURE else 0,
            top_k=int(sampling.top_k) if 0 < sampling.top_k < vocab_size else 0,
            logit_bias={},
        )
        window = _window(sampling)
        # Whether it only takes the best token that is not banned, which a back end can do.
        self.is_greedy = not (plain.temperature or window or len(biased) or processor)
        self._top_k = plain.top_k if plain.temperature else 1
        self._adjusted = np.empty(MAX_ADJUSTED, np.int32)
        self._native_sampler = _native.NativeSampler(
            *(instruction_set or _native.instruction_sets()[0], vocab_size, plain, window),
            *(biased, bias.clip(-MAX_BIAS, MAX_BIAS).astype(np.float32), banned),
        )
        # As in llama-server, the prompt's tokens count too.
        self._native_sampler.add_all(prompt[max(0, len(prompt) - window) :])

    @property
    def restricted(self) -> bool:
        try:
            return bool(self._processor and not self._processor.resting)
        except Exception:  # this is asked for a whole batch, and only its own request may fail
            return True

    def with_top_k(self, span: Span, drafts: list[int]) -> Span:
        """Tell the back end which logits matter, if few do. They hold until it is `restricted`."""
        if self.restricted or not 0 < self._top_k <= MAX_TOP_K:
            return span
        count = self._native_sampler.adjusted(self._adjusted[len(drafts) :])
        if count < 0:
            return span
        self._adjusted[: len(drafts)] = drafts  # each is penalised in the rows after it
        return replace(span, top_k=self._top_k, adjusted=self._adjusted[: len(drafts) + count])

    def sample(self, logits: Logits, top_logprobs: int = 0) -> Token:
        """Overwrites `logits`. Raises ModelError if they are not numbers."""
        if not top_logprobs:
            return Token(self._pick(logits))
        raw = logits.copy()
        return self.score(raw, self._pick(logits), top_logprobs)

    def accept_greedy(self, token: int) -> Token:
        """A result of `Backend.step_greedy`."""
        if token < 0:
            raise _damaged("nan or inf")
        return Token(token)

    def score(self, logits: Logits, token: int, top_logprobs: int) -> Token:
        best, log_total = self._native_sampler.rank(logits, min(int(top_logprobs), len(logits)))
        _require_finite(log_total)
        top = tuple((each, logits.item(each) - log_total) for each in best)
        return Token(token, logits.item(token) - log_total, top)

    def _pick(self, logits: Logits) -> int:
        self._native_sampler.adjust(logits)
        if self._processor:
            self._processor.restrict(logits)
        token, peak = self._native_sampler.pick(logits, self._random())
        if token < 0:
            if self._processor and peak == -math.inf:
                raise RequestError(
                    "The required format allows only tokens that logit_bias or ignore_eos bans. "
                    "Drop one or the other."
                )
            _require_finite(peak)
        if self._processor and (instead := self._processor.accept(token)) is not None:
            token = instead
        self._native_sampler.add(token)
        return token


def _window(sampling: Sampling) -> int:
    if sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1:
        last_n = int(sampling.repeat_last_n)
        return MAX_WINDOW if last_n < 0 else min(last_n, MAX_WINDOW)
    return 0


def _require_finite(logit: float) -> None:
    if not math.isfinite(logit):
        raise _damaged(logit)


def _damaged(logit: object) -> ModelError:
    return ModelError(
        f"The model's logits hold {logit}, so its file is probably damaged. {IF_DAMAGED}"
    )
