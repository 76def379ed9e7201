"""The Python API."""

import os
import threading
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from pintpot.chat import Conversation
from pintpot.chat.images import user_message
from pintpot.chat.schemas import is_only_a_wrapper, unwrapped
from pintpot.chat.tools import function_of
from pintpot.errors import RequestError, SettingsError
from pintpot.options import Options
from pintpot.options.declared import FIELDS
from pintpot.runtime import SAMPLING_NAMES, Answer, Done, Piece, Runtime, TextRequest, start

Messages = Sequence[Mapping[str, Any]]

_OPTION_NAMES = tuple(name for name in FIELDS if name != "model")
_URL_STARTS = ("data:", "http://", "https://", "file://")


class LLM:
    """A model in this process. Threads may share it: their requests run together.

    `model` is a GGUF file, a safetensors folder, `owner/repo:QUANT` or `demo`. Keywords are the
    options of `pintpot serve` (`ctx_size`, `threads`, ...) and sampling defaults such as
    `temperature`.

    Each method takes the options `max_tokens`, `stop`, `ignore_eos`, `json_schema`, `grammar` and
    the sampling fields. `chat` and `stream` also take `tools`, `tool_choice`,
    `parallel_tool_calls`, `response_format`, `thinking`, `reasoning_budget`,
    `chat_template_kwargs`, and with a string `images`: paths, URLs, bytes or Pillow's images. None
    means the default.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        known = _OPTION_NAMES + SAMPLING_NAMES
        if unknown := next((name for name in options if name not in known), None):
            raise SettingsError(f"Unknown setting '{unknown}'. Use one of {', '.join(known)}.")
        options = _given(options)
        sampling = {name: options.pop(name) for name in SAMPLING_NAMES if name in options}
        self._runtime: Runtime | None = start(Options.of(os.fspath(model), **options), sampling)
        self._close = weakref.finalize(self, _close, self._runtime)
        for warning in self._runtime.plan.warnings:
            warnings.warn(warning, stacklevel=2)

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Answer:
        """Continue text or token ids as they stand, with no chat template."""
        return self._answer(_request(_raw_prompt(prompt), **_given(options)))

    def chat(self, messages: str | Messages, **options: Any) -> Answer:
        """Answer OpenAI-style messages. A string is one message from the user."""
        return self._answer(_chat_request(messages, **_given(options)))

    def stream(self, messages: str | Messages, **options: Any) -> Generator[Piece, None, None]:
        """As `chat`, a piece of text at a time. Closing the generator stops the work."""
        with closing(self._events(_chat_request(messages, **_given(options)))) as events:
            for event in events:
                if isinstance(event, Piece) and (event.content or event.reasoning or event.calls):
                    yield event

    def close(self) -> None:
        """Stop the model's threads and free its memory."""
        self._close()
        self._runtime = None  # it holds the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _events(self, request: TextRequest) -> Generator[Piece | Done, None, None]:
        if (runtime := self._runtime) is None:
            raise RequestError("This LLM has been closed. Make a new one.")
        return runtime.stream(request)

    def _answer(self, request: TextRequest) -> Answer:
        *pieces, done = self._events(request)
        assert isinstance(done, Done)
        return Answer.of([piece for piece in pieces if isinstance(piece, Piece)], done)


def _close(runtime: Runtime) -> None:
    try:
        runtime.close()
    except KeyboardInterrupt:
        # Ctrl-C while an exiting program waits for a step. Python aborts if it ends under one.
        if not threading.main_thread().is_alive():
            os._exit(130)
        raise


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _raw_prompt(prompt: Any) -> str | list[int]:
    """Bytes would pass for ids, and a batch of prompts would be joined into one."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray):
        tokens = list(prompt)
        if not any(isinstance(token, str | Mapping) for token in tokens):
            return tokens
    raise RequestError("generate takes one string, or a list of token ids. For messages, use chat.")


def _request(
    prompt: Conversation | str | Sequence[int],
    *,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    json_schema: Mapping[str, Any] | None = None,
    grammar: str = "",
    **sampling: Any,
) -> TextRequest:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(each, str) for each in stops):
        raise RequestError("stop must be a string, or a list of strings.")
    limit = None if max_tokens == -1 else max_tokens
    return TextRequest(
        prompt, sampling, limit, stops, ignore_eos, json_schema=json_schema, grammar=grammar
    )


def _chat_request(
    messages: str | Messages,
    *,
    images: object = (),
    tools: Messages = (),
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    response_format: Mapping[str, Any] | None = None,
    thinking: bool | None = None,
    reasoning_budget: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> TextRequest:
    sources = _image_sources(images)
    if isinstance(messages, str):
        messages = [user_message(messages, sources)]
    elif sources:
        raise RequestError(
            'images goes with a string. In messages, use parts: {"type": "image", "image": Path}.'
        )
    allowed = None
    if not isinstance(tool_choice, str):
        allowed = [function_of(tool_choice, "tool_choice")["name"]]
        tool_choice, parallel_tool_calls = "required", False
    if response_format is not None:
        schema = _schema_of(response_format)
        if schema is not None and options.setdefault("json_schema", schema) != schema:
            raise RequestError("json_schema and response_format differ. Give only one of them.")
    conversation = Conversation(
        messages,
        tools,
        chat_template_kwargs or {},
        tool_choice,
        allowed,
        parallel_tool_calls,
        thinking,
        reasoning_budget,
    )
    return _request(conversation, **options)


def _image_sources(images: object) -> list[object]:
    """One or several. A string is a path, unless it is a URL."""
    given = images if isinstance(images, list | tuple | Iterator) else [images]
    return [
        Path(each) if isinstance(each, str) and not each.startswith(_URL_STARTS) else each
        for each in given
    ]


def _schema_of(response_format: object) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "schema": schema}:
            return schema
        case {"type": "json_schema" | "json_object", "json_schema": Mapping() as given}:
            if not is_only_a_wrapper(given):
                return unwrapped(given)
        case {"type": "json_object"}:
            return {"type": "object"}
    raise RequestError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": ...}}.'
    )
