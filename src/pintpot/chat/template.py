"""The model's own chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pintpot.chat.messages import Conversation, check_tools, normalize_messages
from pintpot.chat.output import THINK_OPEN
from pintpot.chat.tokenizer import Tokenizer
from pintpot.errors import ModelError, RequestError

MAX_NESTING = 100
# Templates test these with `is false` and `is true`, so "false" or 0 would be passed over.
_SWITCHES = ("enable_thinking", "preserve_thinking")

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    thinking: bool  # whether it ends inside a think block, so that the output starts as reasoning


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source or _CHATML
        self._tokenizer = tokenizer
        try:
            self._template = _environment().from_string(self.source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(
                f"The model's chat template is not valid Jinja ({error}). Use another conversion "
                "of the model."
            ) from None

    def render(self, conversation: Conversation) -> str:
        """The prompt as text, for people: it no longer shows which parts the messages wrote."""
        return self._render(conversation, str)

    def encode(self, conversation: Conversation) -> Prompt:
        """The prompt's tokens. Only the template itself can write control tokens."""
        text = self._render(conversation, self._tokenizer.shield)
        tokens = self._tokenizer.with_start(self._tokenizer.encode_shielded(text))
        return Prompt(tokens, thinking=text.rstrip().endswith(THINK_OPEN))

    def _render(self, conversation: Conversation, shield: Callable[[str], str]) -> str:
        check_tools(conversation.tools)
        _check_switches(conversation.template_kwargs)
        given = {
            "add_generation_prompt": True,
            "documents": None,
            **conversation.template_kwargs,
            "messages": normalize_messages(conversation.messages),
            "tools": list(conversation.tools) or None,
        }
        own = {"bos_token": self._tokenizer.bos_text, "eos_token": self._tokenizer.eos_text}
        variables = _map_strings(given, shield) | own
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and can fail as any program can
            raise RequestError(f"The model's chat template refused the messages: {error}") from None


def _check_switches(variables: Mapping[str, Any]) -> None:
    if not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.")
    for name in _SWITCHES:
        if not isinstance(value := variables.get(name), bool | None):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false, not {value!r:.40}."
            )


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(k)): _map_strings(v, change, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
