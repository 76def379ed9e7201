"""Where the layers are put together: settings in, and a model that takes and gives text out."""

import math
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from pintpot import backends
from pintpot.chat import ChatTemplate, Conversation, OutputReader, Tokenizer, recommended_sampling
from pintpot.chat.defaults import Mode
from pintpot.engine import Engine, Handle
from pintpot.engine.request import Event, Finish, Request, Sampling, Token
from pintpot.errors import PintpotError, RequestError
from pintpot.formats import open_checkpoint, resolve_model
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models import load_model
from pintpot.ops import Model
from pintpot.plan import Plan, make_plan, validate
from pintpot.settings import Settings
from pintpot.step import Backend

SAMPLING_NAMES = tuple(f.name for f in fields(Sampling))


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    model: Model
    plan: Plan
    backend: Backend


def load_backend(settings: Settings) -> Loaded:
    """Find, read and plan the model, and start its back end, which the caller must close."""
    validate(settings)  # before a download that may take an hour
    path = resolve_model(settings.model)
    checkpoint = open_checkpoint(path)  # mapped even with --no-mmap, until it is known to fit
    model = load_model(checkpoint)
    plan = make_plan(
        settings,
        model.context_length,
        model.weight_bytes,
        lambda capacity, threads: backends.measure(model, capacity, settings.device, threads),
    )
    if not settings.mmap:
        checkpoint = open_checkpoint(path, mmap=False)
        model = load_model(checkpoint)
    backend = backends.create_backend(model, plan.capacity, settings.device, plan.threads)
    if plan.weights_fit:
        backend.preload()
    return Loaded(checkpoint, model, plan, backend)


@dataclass(frozen=True)
class TextRequest:
    """What every way in asks for, whatever its dialect."""

    prompt: Conversation | str | Sequence[int | str]  # the last two skip the chat template
    sampling: Mapping[str, Any] = field(default_factory=dict)  # only what the caller chose
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False  # bans the end tokens, as in llama-server
    top_logprobs: int = 0
    use_cache: bool = True


@dataclass(frozen=True)
class Job:
    """A request, tokenized and with every default filled in."""

    request: Request
    stop: Sequence[str]
    thinking: bool


@dataclass(frozen=True)
class Piece:
    """The text that one token adds, which may be none. `str()` gives its content."""

    content: str
    reasoning: str
    token: Token | None  # None for text that was held back until the end

    def __str__(self) -> str:
        return self.content


@dataclass(frozen=True)
class Done:
    """A job's last event."""

    finish: Finish
    stop_string: str | None = None


class GenerationError(PintpotError):
    """The engine failed or was closed before the answer was complete."""

    def __init__(self, finish: Finish) -> None:
        super().__init__(finish.error or "pintpot stopped before the answer was complete.")


@dataclass(frozen=True)
class Answer:
    """A whole answer. `str()` gives its content."""

    content: str
    reasoning: str
    tokens: list[int]  # those generated, with the end token if there was one
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int

    @classmethod
    def of(cls, pieces: Sequence[Piece], done: Done) -> "Answer":
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [piece.token.id for piece in pieces if piece.token],
            "length" if done.finish.reason == "length" else "stop",
            done.finish.prompt_tokens,
            done.finish.cached_tokens,
        )

    def __str__(self) -> str:
        return self.content


class _Transcriber:
    """Turns the engine's events into text on its own thread, so that a stop string acts at once."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, emit: Callable[[Piece | Done], None]
    ) -> None:
        self._reader = OutputReader(job.stop, job.thinking)
        self._stop_tokens = job.request.stop_tokens
        self._tokenizer = tokenizer
        self._emit = emit
        self._count = 0
        self.handle: Handle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Finish):
            self._finish(event)
            return
        if not self._reader.stop_string:
            self._count += 1
            data = b"" if event.id in self._stop_tokens else self._tokenizer.token_bytes(event.id)
            delta = self._reader.feed(data)
            self._emit(Piece(delta.content, delta.reasoning, event))
        if self._reader.stop_string and self.handle:  # a token can come before `submit` returns
            self.handle.cancel()

    def _finish(self, finish: Finish) -> None:
        delta = self._reader.feed(b"", final=True)
        if delta.content or delta.reasoning:
            self._emit(Piece(delta.content, delta.reasoning, None))
        if self._reader.stop_string:
            finish = replace(finish, reason="stop", generated_tokens=self._count)
        self._emit(Done(finish, self._reader.stop_string))


class Runtime:
    """One running model. Safe to share among threads. Closing it closes its back end."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        plan: Plan,
        backend: Backend,
        sampling: Mapping[str, Any],
    ) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.plan = plan
        self.name = settings.alias or checkpoint.name
        self.ctx_size = plan.ctx_size
        self.tokenizer = Tokenizer(checkpoint.vocabulary, backend.vocab_size)
        self.template = ChatTemplate(checkpoint.chat_template, self.tokenizer)
        self._sampling = sampling
        self._from_file = _usable(checkpoint.sampling)
        self._backend = backend
        self._engine = Engine(
            backend,
            plan.ctx_size,
            settings.parallel,
            settings.ubatch_size,
            banned_tokens=self.tokenizer.padding_ids,
        )

    def sampling(self, mode: Mode, chosen: Mapping[str, Any]) -> Sampling:
        """The request's choices, else the user's defaults, else the model's."""
        values = recommended_sampling(self.checkpoint.architecture, self._from_file, mode)
        return _sampling({**values, **self._sampling, **chosen})

    def prepare(self, asked: TextRequest) -> Job:
        """Render and tokenize, which for a long prompt takes a good part of a second."""
        mode: Mode
        if isinstance(asked.prompt, Conversation):
            prompt = self.template.encode(asked.prompt)
            tokens, mode = prompt.tokens, "thinking" if prompt.thinking else "answering"
        else:
            tokens, mode = self._encode(asked.prompt), "raw"
        sampling = self.sampling(mode, asked.sampling)
        self.tokenizer.check(sampling.logit_bias)
        stop_tokens = self.tokenizer.stop_ids
        if asked.ignore_eos:
            bans = dict.fromkeys(stop_tokens, -math.inf)
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, **bans})
        request = Request(
            tokens, sampling, asked.max_tokens, stop_tokens, asked.top_logprobs, asked.use_cache
        )
        return Job(request, asked.stop, thinking=mode == "thinking")

    def submit(self, job: Job, on_event: Callable[[Piece | Done], None]) -> Handle:
        """Start, or raise RequestError. `on_event` runs on the engine's thread; Done comes last."""
        transcriber = _Transcriber(job, self.tokenizer, on_event)
        transcriber.handle = self._engine.submit(job.request, transcriber)
        return transcriber.handle

    def stream(self, asked: TextRequest) -> Generator[Piece | Done, None, None]:
        """Block for each event. Closing the generator cancels the request."""
        events: queue.SimpleQueue[Piece | Done] = queue.SimpleQueue()
        handle = self.submit(self.prepare(asked), events.put)
        try:
            while isinstance(event := events.get(), Piece):
                yield event
        finally:
            handle.cancel()
        if event.finish.reason in ("error", "cancelled"):
            raise GenerationError(event.finish)
        yield event

    def close(self) -> None:
        self._engine.close()
        self._backend.close()

    def _encode(self, prompt: str | Sequence[int | str]) -> list[int]:
        parts = [prompt] if isinstance(prompt, str) else list(prompt)
        tokens: list[int] = []
        for part in parts:
            tokens += self.tokenizer.encode(part) if isinstance(part, str) else [part]
        self.tokenizer.check(tokens)
        return self.tokenizer.with_start(tokens) if parts and isinstance(parts[0], str) else tokens


def start(settings: Settings, sampling: Mapping[str, Any]) -> Runtime:
    """Load a model. `sampling` overrides its recommended values for every request."""
    _sampling(sampling)  # a bad value should not wait for the download
    loaded = load_backend(settings)
    try:
        return Runtime(settings, loaded.checkpoint, loaded.plan, loaded.backend, sampling)
    except BaseException:
        loaded.backend.close()
        raise


def _usable(from_file: Mapping[str, float]) -> dict[str, float]:
    """A value out of range would fail every request, for something that nobody asked for."""
    usable = {}
    for name, value in from_file.items():
        with suppress(RequestError, ValueError, OverflowError):
            _sampling({name: int(value) if name == "top_k" else value})
            usable[name] = value
    return usable


def _sampling(values: Mapping[str, Any]) -> Sampling:
    if unknown := next((name for name in values if name not in SAMPLING_NAMES), None):
        raise RequestError(f"Unknown setting '{unknown}'. Use one of {', '.join(SAMPLING_NAMES)}.")
    if values.get("seed") in (-1, 0xFFFFFFFF):  # llama-server's two spellings of "random"
        values = {**values, "seed": None}
    return Sampling(**values)
