"""One running model: prepares requests, and hands them to the engine."""

import math
import queue
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pintpot import vision
from pintpot.chat import Conversation, Tokenizer
from pintpot.chat.guided.guide import GuideConfig, OutputGuide
from pintpot.chat.guided.structured_output import StructuredOutputManager
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.schemas import unwrapped
from pintpot.chat.template import renderer
from pintpot.chat.template.template import Prompt
from pintpot.chat.tokenizer.tokenizer import check_progress
from pintpot.engine import Handle, Progress, Stats
from pintpot.engine.request import PromptImage, Request, Sampling
from pintpot.errors import PintpotError, RequestError
from pintpot.models.families import family_of
from pintpot.models.family import Mode
from pintpot.options import Options
from pintpot.plan.resolve import media_config
from pintpot.runtime.chat_defaults import check_chat_options, load_template, with_defaults
from pintpot.runtime.detokenizer import Detokenizer, Listener
from pintpot.runtime.events import Done, GenerationError, Piece, PreparedRequest, TextRequest
from pintpot.runtime.images import read_images, with_images
from pintpot.runtime.loading import Loaded, load_backend
from pintpot.vision.media import MediaLoader

SAMPLING_NAMES = tuple(f.name for f in fields(Sampling))


class ModelInfo(NamedTuple):
    """What clients ask about a model, which can be kept after it is unloaded."""

    ctx_size: int
    vocab_size: int
    has_vision: bool
    parallel: int


class Runtime:
    """One running model. Safe to share among threads. Closing it closes its back ends."""

    def __init__(self, loaded: Loaded, sampling: Mapping[str, Any]) -> None:
        self.checkpoint = checkpoint = loaded.checkpoint
        self.plan = plan = loaded.plan
        self.name = plan.alias or checkpoint.name
        self.ctx_size = plan.engine.ctx_size
        self._context = None if plan.engine.context_shift else self.ctx_size  # prompts must fit it
        self.tokenizer = Tokenizer(checkpoint.vocabulary, loaded.backend.vocab_size)
        self.has_vision = loaded.encoder is not None
        self.pooling = loaded.model.pooling if loaded.model else None  # of an embedding model
        self.template = load_template(
            plan.chat, checkpoint.chat_template, self.tokenizer, self.has_vision
        )
        self._loaded, self._backend, self._encoder = loaded, loaded.backend, loaded.encoder
        self._media = MediaLoader(plan.media)
        self._structured_output = StructuredOutputManager(self.tokenizer, self.template.format)
        self._sampling = sampling
        self._from_file = _usable(checkpoint.sampling)
        self._engine = loaded.start_engine(self.tokenizer.padding_ids)

    def sampling(self, mode: Mode, chosen: Mapping[str, Any]) -> Sampling:
        """The request's choices, else the user's defaults, else the model's."""
        values = family_of(self.checkpoint).recommended_sampling(self._from_file, mode)
        return _sampling({**values, **self._sampling, **chosen})

    def default_sampling(self) -> dict[str, Sampling]:
        """What each kind of request gets if it chooses nothing. It renders a prompt."""
        hello = with_defaults(Conversation([{"role": "user", "content": "Hello"}]), self.plan.chat)
        found = {"raw": self.sampling("raw", {})}
        with suppress(PintpotError):  # a template may refuse even that
            prompt = self.template.encode(hello)
            for kind in ("chat", "tools"):
                found[kind] = self.sampling(
                    _mode(prompt, hello.reasoning_budget, kind == "tools"), {}
                )
        return found

    def prepare(self, request: TextRequest) -> PreparedRequest:
        """Render and tokenize, and read any images. That can take seconds."""
        if self.pooling:
            raise RequestError(
                f"{self.name} is an embedding model, so it writes no text. Send its input to "
                "/v1/embeddings, or use another model."
            )
        mode: Mode
        images: list[PromptImage] = []
        if isinstance(request.json_schema, Mapping):
            request = replace(request, json_schema=unwrapped(request.json_schema))
        if isinstance(request.prompt, Conversation):
            conversation = with_defaults(request.prompt, self.plan.chat)
            prompt, decoded = self._render(conversation, self._context)
            if self._encoder and decoded:
                prompt, images = with_images(prompt, decoded, self._encoder)
            tokens, boundaries = prompt.tokens, prompt.boundaries
            budget = conversation.reasoning_budget
            mode = _mode(prompt, budget, bool(conversation.tools))
            parser_config, guide_config = self._structured_output.for_chat(
                conversation, prompt, request.json_schema, request.grammar
            )
            guide_config = replace(guide_config, budget=budget, end_loops=not request.ignore_eos)
        else:
            tokens, boundaries, mode = np.array(self._encode(request.prompt), np.int32), [], "raw"
            parser_config = ParserConfig(line_limits=request.line_limits)
            guide_config = GuideConfig(
                answer=self._structured_output.for_text(request.json_schema, request.grammar)
            )
        sampling = self.sampling(mode, request.sampling)
        self.tokenizer.check(sampling.logit_bias)
        stop_tokens = self.tokenizer.stop_ids
        if request.ignore_eos:
            bans = dict.fromkeys(stop_tokens, -math.inf)
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, **bans})
        for_engine = Request(
            tokens,
            sampling,
            request.max_tokens,
            stop_tokens,
            request.top_logprobs,
            request.use_cache,
        )
        for_engine = replace(
            for_engine, boundaries=boundaries, images=images, scores_prompt=request.scores_prompt
        )
        reasoning_format = request.reasoning_format or self.plan.chat.reasoning_format
        return PreparedRequest(
            for_engine, request.stop, parser_config, guide_config, reasoning_format
        )

    def count_tokens(self, conversation: Conversation) -> int:
        """The length of its prompt, which may exceed the context."""
        prompt, images = self._render(with_defaults(conversation, self.plan.chat))
        return len(prompt.tokens) + sum(image.tokens - 1 for image in images)

    def render(self, conversation: Conversation) -> str:
        """Its prompt as text."""
        return self.template.render(with_defaults(conversation, self.plan.chat))

    def submit(self, job: PreparedRequest, listener: Listener) -> Handle:
        """Start, or raise RequestError."""
        request = job.request
        if job.parser_config.thinking or job.parser_config.may_think or job.guide_config.answer:
            request = replace(
                request,
                logits_processor=OutputGuide(job.guide_config, job.parser_config, self.tokenizer),
            )
        detokenizer = Detokenizer(job, self.tokenizer, listener)
        detokenizer.handle = self._engine.submit(request, detokenizer)
        return detokenizer.handle

    def stream(self, request: TextRequest) -> Generator[Piece | Done, None, None]:
        """Block for each event. Closing the generator cancels the request."""
        texts: queue.SimpleQueue[Iterable[Piece | Done]] = queue.SimpleQueue()
        handle = self.submit(self.prepare(request), lambda text, _: texts.put(text))
        events = chain.from_iterable(iter(texts.get, None))
        try:
            while isinstance(event := next(events), Piece):
                yield event
        finally:
            handle.cancel()
        if event.finish.reason in ("error", "cancelled"):
            raise GenerationError(event.finish)
        yield event

    @property
    def fault(self) -> str | None:
        """Why the engine stopped by itself, if it did."""
        return self._engine.fault

    def on_fault(self, callback: Callable[[str], None]) -> None:
        self._engine.on_fault(callback)

    def progress(self) -> list[Progress]:
        return self._engine.progress()

    def info(self) -> ModelInfo:
        vocab_size, parallel = self.tokenizer.vocab_size, self.plan.engine.parallel
        return ModelInfo(self.ctx_size, vocab_size, self.has_vision, parallel)

    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def device(self) -> str:
        return self.plan.backend.device

    @property
    def kernel_launches(self) -> int | None:
        """None where the back end does not count them."""
        return getattr(self._backend, "kernel_launches", None)

    def describe(self) -> Any:
        """What the back end says of itself, or None."""
        describe = getattr(self._backend, "describe", None)
        return describe() if describe else None

    def close(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
            self._loaded.close()

    def discard(self) -> None:
        """After `close`: let go of the weights and caches, while answers are still being sent."""
        del self.checkpoint, self._loaded, self._backend, self._encoder, self._engine

    def _render(
        self, conversation: Conversation, context: int | None = None
    ) -> tuple[Prompt, list[vision.PreparedImage]]:
        """The prompt, with one placeholder token for each image, and the decoded images."""
        prompt = self.template.encode(conversation, context)
        if not (self._encoder and prompt.images):
            return prompt, []
        images, unreadable = read_images(prompt, self._media, self._encoder, context)
        if unreadable:
            prompt = self.template.encode(conversation, context, unreadable)
        return prompt, images

    def _encode(self, prompt: str | Sequence[int | str]) -> list[int]:
        parts = [prompt] if isinstance(prompt, str) else list(prompt)
        tokens: list[int] = []
        for done, part in enumerate(parts):
            if isinstance(part, str):
                check_progress(len(tokens), done / len(parts), self._context)
                tokens += self.tokenizer.encode(part, context=self._context)
            else:
                tokens.append(part)
        self.tokenizer.check(tokens)
        return self.tokenizer.with_start(tokens) if parts and isinstance(parts[0], str) else tokens


def check_settings(options: Options, sampling: Mapping[str, Any]) -> None:
    """All that needs no model: a bad value should not wait for a download, or for a request."""
    _sampling(sampling)
    options.validate()
    check_chat_options(options.chat)
    MediaLoader(media_config(options.media))  # which checks its flags


def start(options: Options, sampling: Mapping[str, Any]) -> Runtime:
    """Load a model. `sampling` overrides its recommended values for every request."""
    renderer.shared.start()  # it gets ready while the model loads
    check_settings(options, sampling)
    loaded = load_backend(options)
    try:
        return Runtime(loaded, sampling)
    except BaseException:
        loaded.close()
        raise


def _mode(prompt: Prompt, budget: int | None, has_tools: bool) -> Mode:
    if prompt.thinking or (prompt.may_think and budget != 0):
        return "thinking_with_tools" if has_tools else "thinking"
    return "answering_with_tools" if has_tools else "answering"


def _usable(from_file: Mapping[str, float]) -> dict[str, float]:
    """The file's valid sampling values. An invalid one would fail every request."""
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
