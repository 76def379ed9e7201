"""Picks each token as llama-server does: bias, penalties, top-k, top-p, min-p, temperature.

Nothing here sorts the vocabulary: at 248,320 logits that would take longer than a GPU's step.
"""

import math
from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from pintpot.engine.pool import Ids
from pintpot.engine.request import Guide, Sampling, Token
from pintpot.errors import ModelError, RequestError

Logits = NDArray[np.float32]
Indices = NDArray[np.intp]

BLOCK = 64
MANY = 512
LOWEST = np.finfo(np.float32).min
MAX_BIAS = 1e20  # leaves room for penalties and temperature within float32
COLDEST = 1e-6  # lower temperatures are greedy in effect, and dividing by them could overflow


class Sampler:
    """One request's random stream and penalty window."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Ids,
        banned: Ids,
        vocab_size: int,
        guide: Guide | None = None,
    ) -> None:
        self._sampling = sampling
        self._guide = guide
        self._random = np.random.default_rng(
            None if sampling.seed is None else int(sampling.seed) % 2**64
        )
        self._penalties = Penalties(sampling, prompt)
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        bias = np.fromiter(sampling.logit_bias.values(), np.float64)
        self._bias = bias.clip(-MAX_BIAS, MAX_BIAS).astype(np.float32)
        self._banned = np.union1d(banned, self._biased[bias == -np.inf])
        if len(self._banned) == vocab_size:
            raise RequestError("logit_bias bans every token. Leave at least one.")

    def sample(self, logits: Logits, top_logprobs: int = 0) -> Token:
        """Overwrites `logits`. Raises ModelError if they are not numbers."""
        if not top_logprobs:
            return Token(self._pick(logits))
        raw = logits.copy()
        token = self._pick(logits)
        peak = _finite(raw.max())
        log_total = peak + math.log(np.exp(raw - peak).sum())
        top = tuple((int(i), float(raw[i]) - log_total) for i in top_k(raw, top_logprobs))
        return Token(token, float(raw[token]) - log_total, top)

    def _pick(self, logits: Logits) -> int:
        logits[self._biased] += self._bias
        self._penalties.apply(logits)
        logits[self._banned] = -np.inf
        if self._guide:
            self._guide.restrict(logits)
        token = int(logits.argmax())  # the first NaN, if there is one
        if self._guide and logits[token] == -np.inf:
            raise RequestError(
                "The required format allows only tokens that logit_bias or ignore_eos bans. "
                "Drop one or the other."
            )
        peak = _finite(logits[token])
        if self._sampling.temperature >= COLDEST:
            ids = self._candidates(logits, peak)
            chosen = logits if ids is None else logits[ids]
            index = self._draw(np.exp((chosen - peak) / self._sampling.temperature))
            token = index if ids is None else int(ids[index])
        self._penalties.add(token)
        if self._guide:
            self._guide.accept(token)
        return token

    def _candidates(self, logits: Logits, peak: float) -> Indices | None:
        """What top-k, top-p and min-p leave. None is every token."""
        sampling = self._sampling
        ids = top_k(logits, sampling.top_k) if sampling.top_k > 0 else None
        if sampling.top_p < 1:
            weights = np.exp((logits if ids is None else logits[ids]) - peak)
            mass = sampling.top_p * float(weights.sum())
            if ids is None:
                ids = _best_holding(logits, weights, mass)
                weights = weights[ids]
            ids = ids[: weights.cumsum(dtype=np.float64).searchsorted(mass) + 1]
        if sampling.min_p > 0:
            floor = peak + math.log(sampling.min_p)
            ids = np.flatnonzero(logits >= floor) if ids is None else ids[logits[ids] >= floor]
        return ids

    def _draw(self, weights: Logits) -> int:
        first = 0
        if len(weights) > MANY:  # a running sum is slow, so first draw a block by its total
            first = MANY * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), MANY)))
        bounds = weights[first : first + MANY].cumsum(dtype=np.float64)
        return first + int(bounds.searchsorted(self._random.random() * bounds[-1], "right"))


class Penalties:
    """Counts the last `repeat_last_n` tokens. As in llama-server, the prompt's count too."""

    def __init__(self, sampling: Sampling, prompt: Ids) -> None:
        self._sampling = sampling
        active = (
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repeat_penalty != 1
        )
        size = sampling.repeat_last_n if active else 0
        self._size = math.inf if size < 0 else size
        self._window = deque(prompt[int(max(0, len(prompt) - self._size)) :].tolist())
        self._counts = Counter(self._window)

    def add(self, token: int) -> None:
        self._window.append(token)
        self._counts[token] += 1
        if len(self._window) > self._size:
            oldest = self._window.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]

    def apply(self, logits: Logits) -> None:
        if not self._counts:
            return
        sampling = self._sampling
        ids = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.float32)
        seen = logits[ids]
        seen = np.where(seen > 0, seen / sampling.repeat_penalty, seen * sampling.repeat_penalty)
        logits[ids] = seen - counts * sampling.frequency_penalty - sampling.presence_penalty


def top_k(logits: Logits, k: int) -> Indices:
    """The ids of the k largest logits, best first. Of equals, the lowest id comes first.

    Banned tokens are left out: under a grammar nearly all are, and they would all need sorting.
    """
    blocks = len(logits) // BLOCK
    if k > blocks:
        k = min(k, len(logits))
        floor = max(np.partition(logits, -k)[-k], LOWEST)
        return _best_first(logits, np.flatnonzero(logits >= floor))[:k]
    # Blocks are strided, which makes their maxima a vector operation over whole rows.
    maxima = logits[: blocks * BLOCK].reshape(BLOCK, blocks).max(axis=0)
    # k different logits reach this, so the k best do.
    floor = max(np.partition(maxima, -k)[-k], LOWEST)
    members = np.arange(BLOCK)[:, None] * blocks + np.flatnonzero(maxima >= floor)
    ids = np.concatenate([members.ravel(), np.arange(blocks * BLOCK, len(logits))])
    return _best_first(logits, ids[logits[ids] >= floor])[:k]


def _best_first(logits: Logits, ids: Indices) -> Indices:
    return ids[np.argsort(-logits[ids], kind="stable")]


def _best_holding(logits: Logits, weights: Logits, mass: float) -> Indices:
    """Enough of the best tokens, in order, for their weights to reach `mass`."""
    ids = top_k(logits, BLOCK)  # a trained model seldom needs more
    if weights[ids].sum(dtype=np.float64) >= mass:
        return ids
    # All the tokens below this floor hold less than top-p cuts off, so none needs sorting.
    floor = min(1.0, (float(weights.sum()) - mass) / len(logits))
    return _best_first(logits, np.flatnonzero(weights >= floor))


def _finite(logit: np.float32) -> float:
    if not math.isfinite(logit):
        raise ModelError(
            f"The model's logits hold {logit}, so its file is probably damaged. Download it again."
        )
    return float(logit)
