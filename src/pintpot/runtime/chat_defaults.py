"""The server's defaults for chat, which a request's own choices override."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from pintpot.chat import ChatTemplate, Conversation, Tokenizer
from pintpot.chat.template import renderer
from pintpot.chat.template.template import check_switches
from pintpot.core.config import ChatConfig
from pintpot.core.text import decode_text
from pintpot.errors import RequestError, SettingsError
from pintpot.options.declared import ChatOptions

MAX_TEMPLATE_BYTES = 1 << 20


def check_chat_options(given: ChatOptions) -> None:
    """Needs no model, so that a mistake does not wait for a download."""
    try:
        check_switches(given.chat_template_kwargs or {})
    except RequestError as error:
        raise SettingsError(str(error)) from None
    if path := given.chat_template_file:
        try:
            renderer.shared.check(_read_template(path))
        except renderer.RenderError as error:
            raise SettingsError(f"--chat-template-file {path} {error}. Fix it.") from None


def load_template(
    config: ChatConfig, from_model: str | None, tokenizer: Tokenizer, has_vision: bool
) -> ChatTemplate:
    path = config.template_file
    return ChatTemplate(_read_template(path) if path else from_model, tokenizer, has_vision)


def with_defaults(conversation: Conversation, config: ChatConfig) -> Conversation:
    """The conversation with its switches in `template_kwargs`, and None for an unlimited budget."""
    check_switches(conversation.template_kwargs)
    requested = conversation.reasoning_budget
    if requested is not None and (not isinstance(requested, Integral) or requested < -1):
        raise RequestError(
            "reasoning_budget must be a number of tokens, or -1 for no limit, "
            f"not {requested!r:.40}."
        )
    if not isinstance(conversation.thinking, bool | None):
        raise RequestError(f"thinking must be true or false, not {conversation.thinking!r:.40}.")
    budget = config.reasoning_budget if requested is None else requested
    layers: list[Mapping[str, Any]] = [
        # Without earlier reasoning, each user message rewrites the prompt and calls get worse.
        {"preserve_thinking": True},
        config.template_kwargs,
        {"enable_thinking": conversation.thinking},
        {"reasoning_effort": effort} if (effort := conversation.reasoning_effort) else {},
        conversation.template_kwargs,
        {"enable_thinking": False if budget == 0 else None},
    ]
    variables = {
        name: value
        for layer in layers
        for name, value in layer.items()
        if value is not None or not name.endswith("_thinking")
    }
    # A template may have no switch, or let the system prompt overrule it.
    limit = 0 if variables.get("enable_thinking") is False else None if budget == -1 else budget
    return replace(conversation, template_kwargs=variables, reasoning_budget=limit)


def _read_template(path: str) -> str:
    problem = f"--chat-template-file {path}"
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SettingsError(f"{problem} cannot be read ({reason}). Check the path.") from None
    if len(data) > MAX_TEMPLATE_BYTES:
        raise SettingsError(f"{problem} is over 1 MiB. Give a Jinja chat template.")
    try:
        source = decode_text(data)
    except UnicodeDecodeError:
        raise SettingsError(f"{problem} is not text. Save it as UTF-8.") from None
    if "messages" not in source:
        raise SettingsError(f"{problem} never uses `messages`. Give a Jinja chat template.")
    return source.replace("\r\n", "\n")
