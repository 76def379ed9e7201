"""Samples each token as llama-server does: bias, penalties, top-k, top-p, min-p, temperature.

The passes over the vocabulary are native, and none sorts it: see `native/sampling/row_sampler.h`.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.core import candidates
from pintpot.core.candidates import GUESS, Candidates, Rules, Selection
from pintpot.core.step import Span
from pintpot.engine.pool import Ids
from pintpot.engine.request import LogitsProcessor, Sampling, Token
from pintpot.errors import IF_DAMAGED, ModelError, RequestError

Logits = NDArray[np.float32]

MAX_BIAS = 1e20  # leaves room for penalties and temperature within float32
MIN_TEMPERATURE = 1e-6  # lower ones are greedy in effect, and dividing by them could overflow
MAX_WINDOW = 2**31  # a penalty window that no request outgrows
MAX_TOP_K, MAX_ADJUSTED = 256, 2048  # past these, a back end might as well score every token
SPARE_CANDIDATES = 8  # beyond top-k, to stand in for those that a grammar forbids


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
        self._uniforms: deque[float] = deque()  # drawn, for tokens yet to be sampled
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
        self._top_k = plain.top_k if plain.temperature else 1
        self._adjusted = np.empty(MAX_ADJUSTED, np.int32)
        self._vocab_size, kernels = vocab_size, instruction_set or _native.instruction_sets()[0]
        clipped = bias.clip(-MAX_BIAS, MAX_BIAS).astype(np.float32)
        self._native_sampler = _native.NativeSampler(
            kernels, vocab_size, plain, window, biased, clipped, banned
        )
        # As in llama-server, the prompt's tokens count too.
        self._native_sampler.add_all(prompt[max(0, len(prompt) - window) :])

        # None unless a back end can find its candidates.
        self.rules = _rules(plain, biased, clipped, banned, vocab_size, bool(processor))
        self._recent: deque[int] = deque(maxlen=0)
        if window > candidates.MAX_WINDOW:
            self.rules = None
        elif self.rules:
            self._recent = deque(prompt[max(0, len(prompt) - window) :].tolist(), window)
            self._among_candidates = _native.NativeSampler(
                kernels, self.rules.candidates, plain, 0, biased[:0], clipped[:0], banned[:0]
            )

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

    def selection(self, drafts: list[int], follows: bool = False) -> Selection:
        """For the next token, or if it `follows`, for the one after that."""
        assert self.rules
        history = [*self._recent, *([GUESS] if follows else drafts)]
        return Selection(self.rules, history, self._recent.maxlen or 0, self._uniform(follows))

    def sample(self, logits: Logits, top_logprobs: int = 0) -> Token:
        """Overwrites `logits`. Raises ModelError if they are not numbers."""
        raw = logits.copy() if top_logprobs else logits
        self._native_sampler.adjust(logits)
        token = self._accept(self._pick(logits))
        return self.score(raw, token, top_logprobs) if top_logprobs else Token(token)

    def sample_among(self, best: Candidates) -> Token:
        """The token that `sample` would give for the same row."""
        assert self.rules
        if not self.restricted:
            place, peak = self._among_candidates.pick(best.logits, self._uniform())
            _require_finite(peak)
            token = best.ids.item(place)
        elif (token := self._pick_allowed(best)) < 0:
            logits = best.read_row()
            logits[self.rules.limit :] = -np.inf
            token = self._pick(logits)
        return Token(self._accept(token))

    def score(self, logits: Logits, token: int, top_logprobs: int) -> Token:
        best, log_total = self._native_sampler.rank(logits, min(int(top_logprobs), len(logits)))
        _require_finite(log_total)
        top = tuple((each, logits.item(each) - log_total) for each in best)
        return Token(token, logits.item(token) - log_total, top)

    def _uniform(self, ahead: int = 0) -> float:
        while len(self._uniforms) <= ahead:
            self._uniforms.append(self._random())
        return self._uniforms[ahead]

    def _pick(self, logits: Logits) -> int:
        if self._processor:
            self._processor.restrict(logits)
        token, peak = self._native_sampler.pick(logits, self._uniform())
        if token < 0:
            if self._processor and peak == -math.inf:
                raise RequestError(
                    "The required format allows only tokens that logit_bias or ignore_eos bans. "
                    "Drop one or the other."
                )
            _require_finite(peak)
        return token

    def _pick_allowed(self, best: Candidates) -> int:
        """What `_pick` would give, or -1 if that depends on logits that are not among the best.

        Each of those lies between -inf and the last candidate's. The more they weigh, the further
        down the order a draw falls. So if both extremes give one token, the true logits give it.
        """
        assert self._processor
        known = best.ids[best.logits > best.logits[-1]]
        logits = np.full(self._vocab_size, best.logits[-1], np.float32)
        logits[best.ids] = best.logits
        self._processor.restrict(logits)
        token, _ = self._native_sampler.pick(logits, self._uniform())
        allowed = logits[known]
        logits.fill(-np.inf)
        logits[known] = allowed
        return token if token == self._native_sampler.pick(logits, self._uniform())[0] else -1

    def _accept(self, token: int) -> int:
        self._uniforms.popleft()
        if self._processor and (instead := self._processor.accept(token)) is not None:
            token = instead
        self._native_sampler.add(token)
        self._recent.append(token)
        return token


def _rules(
    plain: Sampling, biased: Ids, bias: Logits, banned: Ids, vocab_size: int, guided: bool
) -> Rules | None:
    """`banned` is sorted. Those at the vocabulary's end, as its padding is, need no list."""
    limit = vocab_size - int((banned == np.arange(vocab_size - len(banned), vocab_size)).sum())
    top_k = plain.top_k if plain.temperature else 1
    banned, kept = banned[banned < limit], ~np.isin(biased, banned)
    ids = np.concatenate([biased[kept], banned])
    if not 0 < top_k <= candidates.MAX_CANDIDATES or len(ids) > candidates.MAX_BIASES:
        return None
    return Rules(
        *(limit, ids, np.concatenate([bias[kept], np.full(len(banned), -np.inf, np.float32)])),
        *(plain.repeat_penalty, plain.frequency_penalty, plain.presence_penalty),
        candidates=min(top_k + SPARE_CANDIDATES * guided, candidates.MAX_CANDIDATES, limit),
        top_k=min(top_k, limit),
        top_p=plain.top_p,
        min_p=plain.min_p,
        temperature=plain.temperature or 1,
    )


def _window(sampling: Sampling) -> int:
    if sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1:
        last_n = int(sampling.repeat_last_n)
        return MAX_WINDOW if last_n < 0 else min(last_n, MAX_WINDOW)
    return 0


def _require_finite(logit: float) -> None:
    if not math.isfinite(logit):
        raise ModelError(
            f"The model's logits hold {logit}, so its file is probably damaged. {IF_DAMAGED}"
        )
