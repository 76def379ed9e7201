"""What the engine is asked, and what it answers: tokens in, tokens out."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.errors import RequestError

Reason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Sampling:
    """How to sample each token. These defaults change nothing; each family has its own."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # tokens that the penalties look back over; -1 is all, 0 is off
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token

    def __post_init__(self) -> None:
        _require("temperature", self.temperature, 0, 1000)
        _require_whole("top_k", self.top_k, -1)
        _require("top_p", self.top_p, 0, 1)
        _require("min_p", self.min_p, 0, 1)
        _require("presence_penalty", self.presence_penalty, -1000, 1000)
        _require("frequency_penalty", self.frequency_penalty, -1000, 1000)
        _require("repeat_penalty", self.repeat_penalty, 0.001, 1000)
        _require_whole("repeat_last_n", self.repeat_last_n, -1)
        if self.seed is not None:
            _require_whole("seed", self.seed, -math.inf)
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError("logit_bias must map token ids to numbers.")
        for token, bias in self.logit_bias.items():
            finite = isinstance(bias, Real) and abs(bias) <= sys.float_info.max
            if not finite and bias != -math.inf:
                raise RequestError(
                    f"logit_bias of token {token} must be finite, or -inf to ban it, not {bias!r}."
                )


class LogitsProcessor(Protocol):
    """Constrains or forces one request's tokens. It runs on the engine's thread, for every token.

    If it raises, its request alone fails. Reported log-probabilities are those before it acts.
    """

    @property
    def resting(self) -> bool:
        """Whether `restrict` would leave the next token's logits as they are."""

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Set forbidden tokens to -inf, in place. Bias, penalties and bans have been applied.

        To force a token, ban the rest and give it a finite logit. To end, force a stop token.
        It may be called twice for one token, and not at all while it is `resting`.
        """

    def accept(self, token: int) -> int | None:
        """Learn which token was sampled. It may return another, which then takes its place."""


class Pooler(Protocol):
    """Takes the outputs of an embedding model's prompt. It runs on the engine's thread."""

    every_token: bool  # or else only the last

    def add(self, states: NDArray[np.float32], end: int) -> None:
        """Those of the tokens just before `end`. After pre-emption, some come again."""


@dataclass(frozen=True)
class PromptImage:
    """Stands for `rows` times `columns` placeholder tokens of a prompt, row by row.

    `embed` returns their embeddings, [tokens, hidden], which the engine may keep. It runs on the
    engine's thread, between steps, and only if they are needed. If it raises, its request alone
    fails: as a bad request, if the error is a RequestError.

    For long work it returns an iterator instead, of None after each part and then the embeddings.
    Other requests run between the parts, and a cancelled one's iterator is dropped.
    """

    start: int  # the index of its first placeholder
    rows: int
    columns: int
    digest: bytes  # of the pixels, and of all else that the embeddings depend on: the encoder too
    embed: Callable[[], NDArray[np.float32] | Iterator[NDArray[np.float32] | None]]
    needed: bool = False  # the answer is about it, so no prompt is cut to fit without it

    def __post_init__(self) -> None:
        _require_whole("An image's start", self.start, 0)
        _require_whole("An image's rows", self.rows, 1)
        _require_whole("An image's columns", self.columns, 1)
        if not isinstance(self.digest, bytes) or not self.digest:
            raise RequestError("An image's digest must be bytes, and not empty.")

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int] | NDArray[np.int32]  # an array is quicker to check
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # lowered to what the context leaves; 0 only prefills
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int = 0  # report this many, from the raw logits over the whole vocabulary
    use_cache: bool = True  # False computes the whole prompt again
    boundaries: Sequence[int] = ()  # lengths of the prefixes after which clients rewrite history
    logits_processor: LogitsProcessor | None = None  # it has state: one for each request
    images: Sequence[PromptImage] = ()
    scores_prompt: bool = False  # computes all of it, for its tokens' log-probabilities
    pooler: Pooler | None = None  # with max_tokens 0. It has state: one for each request

    def __post_init__(self) -> None:
        _require_whole("max_tokens", self.max_tokens or 0, 0)
        _require_whole("top_logprobs", self.top_logprobs, 0)
        for boundary in self.boundaries:
            _require_whole("A boundary", boundary, 0)


@dataclass(frozen=True)
class Token:
    """One generated token. A stop token is reported too, just before the Finish."""

    id: int
    logprob: float | None = None  # set with `top`, when the request asks for them
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), best first


@dataclass(frozen=True)
class PromptScores:
    """A request's first event, if it asks. The prompt's first token has no log-probability."""

    tokens: Sequence[Token]


@dataclass(frozen=True)
class DraftCounts:
    """How one proposer's drafts have fared."""

    rounds: int = 0  # steps that verified any
    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(
            self.rounds + other.rounds, self.drafted + other.drafted, self.accepted + other.accepted
        )


@dataclass(frozen=True)
class Finish:
    """A request's last event."""

    reason: Reason
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that came from the prefix cache
    generated_tokens: int
    prompt_seconds: float  # from admission to the first token
    generation_seconds: float  # from the first token to the last
    error: str | None = None
    truncated: bool = False  # whether context shifting dropped tokens
    bad_request: bool = False  # whether the error lies in the request, so that a retry is futile
    drafts: Mapping[str, DraftCounts] = field(default_factory=dict)  # by the proposers it used


Event = PromptScores | Token | Finish


def _require_whole(name: str, value: Any, least: float) -> None:
    """A wrong type would fail on the engine's thread, and take other requests with it."""
    if not isinstance(value, Integral):
        raise RequestError(f"{name} must be a whole number, not {value!r}.")
    _require(name, value, least)


def _require(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if not isinstance(value, Real):
        raise RequestError(f"{name} must be a number, not {value!r}.")
    if value < least or not value <= most:  # written so that NaN fails
        wanted = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise RequestError(f"{name} must be {wanted}, not {value}.")
