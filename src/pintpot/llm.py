"""The Python API."""

import os
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from pintpot.chat import Conversation
from pintpot.runtime import SAMPLING_NAMES, Answer, Done, Piece, TextRequest, start
from pintpot.settings import Settings

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A model in this process. Threads may share it: their requests run together.

    `model` is a GGUF file, a safetensors folder, `owner/repo:QUANT` or `demo`. Keywords are the
    fields of `Settings` (`ctx_size`, `threads`, ...) and sampling defaults (`temperature`, ...).

    Each method takes the options `max_tokens`, `stop`, `ignore_eos` and the sampling fields.
    `chat` and `stream` also take `tools` and `chat_template_kwargs`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        sampling = {name: settings.pop(name) for name in SAMPLING_NAMES if name in settings}
        self._runtime = start(Settings(os.fspath(model), **settings), sampling)
        self._close = weakref.finalize(self, self._runtime.close)
        for warning in self._runtime.plan.warnings:
            warnings.warn(warning, stacklevel=2)

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Answer:
        """Continue text or token ids as they stand, with no chat template."""
        return self._answer(_request(prompt, **options))

    def chat(self, messages: str | Messages, **options: Any) -> Answer:
        """Answer OpenAI-style messages. A string is one message from the user."""
        return self._answer(_chat_request(messages, **options))

    def stream(self, messages: str | Messages, **options: Any) -> Generator[Piece, None, None]:
        """As `chat`, a piece of text at a time. Closing the generator stops the work."""
        with closing(self._runtime.stream(_chat_request(messages, **options))) as events:
            for event in events:
                if isinstance(event, Piece) and (event.content or event.reasoning):
                    yield event

    def close(self) -> None:
        """Stop the model's threads and free its memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, asked: TextRequest) -> Answer:
        *pieces, done = self._runtime.stream(asked)
        assert isinstance(done, Done)
        return Answer.of([piece for piece in pieces if isinstance(piece, Piece)], done)


def _request(
    prompt: Conversation | str | Sequence[int],
    *,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    **sampling: Any,
) -> TextRequest:
    stops = [stop] if isinstance(stop, str) else stop
    return TextRequest(prompt, sampling, max_tokens, stops, ignore_eos)


def _chat_request(
    messages: str | Messages,
    *,
    tools: Messages = (),
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> TextRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return _request(Conversation(messages, tools, chat_template_kwargs or {}), **options)
