"""The model's own chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count, repeat
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pintpot.chat.images import IMAGE_PAD, IMAGE_PLACE, VISION_END, VISION_START
from pintpot.chat.messages import (
    RESULT_CLOSE,
    RESULT_OPEN,
    Conversation,
    Message,
    is_wrapped_result,
    normalize_messages,
    wrap_tools,
)
from pintpot.chat.parser import THINK_CLOSE, THINK_OPEN
from pintpot.chat.tokenizer import Tokenizer
from pintpot.chat.tools import MAX_NESTING, read_tools
from pintpot.errors import ModelError, RequestError

# Templates test these with `is false` and `is true`, so "false" or 0 would be passed over.
_SWITCHES = ("enable_thinking", "preserve_thinking")

_DICT_ATTRIBUTES = frozenset(dir(dict))

_Change = Callable[[str], str]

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
    boundaries: list[int]  # lengths of the prefixes after which clients rewrite history
    answer_start: str  # what a prefill has already said
    images: Sequence[tuple[int, object]] = ()  # the index of each one's placeholder, and its source


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, sees: bool = False) -> None:
        self.source = source or _CHATML
        self._sees = sees
        self._tokenizer = tokenizer
        self._template = compile_template(self.source)

    def render(self, conversation: Conversation) -> str:
        """The prompt as text, for people: it no longer shows which parts the messages wrote."""
        text, prefill, _ = self._render(conversation, str, str)
        return text + _continuation(text, prefill, str)[0]

    def encode(self, conversation: Conversation, context: int | None = None) -> Prompt:
        """Only the template can write control tokens. `context` is as in `Tokenizer.encode`."""
        tokenizer = self._tokenizer
        text, prefill, images = self._render(conversation, tokenizer.shield, self._shield_quoted)
        more, thinking, answer_start = _continuation(text, prefill, tokenizer.shield)
        tokens = tokenizer.with_start(tokenizer.encode_shielded(text + more, context))
        places = _indices(tokens, tokenizer.image_id) if images else []
        if len(places) != len(images):
            raise RequestError(
                f"The messages hold {len(images)} images, but the model's chat template and "
                f"vocabulary place {len(places)}. Use the model's own template."
            )
        placed = list(zip(places, images, strict=True))
        return Prompt(tokens, thinking, self._boundaries(tokens), answer_start, placed)

    def _render(
        self, conversation: Conversation, shield: _Change, shield_quoted: _Change
    ) -> tuple[str, Message | None, list[object]]:
        """Up to where the answer starts; the message that it continues, if any; and its images."""
        read_tools(conversation.tools)
        check_switches(conversation.template_kwargs)
        messages = normalize_messages(conversation.messages, self._sees)
        images = [source for message in messages for source in message.pop("images", ())]
        unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        prefill = messages.pop() if conversation.prefill and unfinished else None
        given = {
            "add_generation_prompt": True,
            "documents": None,
            **conversation.template_kwargs,
            "tools": wrap_tools(conversation.tools or ()) or None,
        }
        marks = _image_marks(bool(conversation.template_kwargs.get("add_vision_id")))
        variables = _map_strings(given, shield) | {
            "messages": [
                _shown(m, shield_quoted if m["role"] in ("user", "tool") else shield, marks)
                for m in messages
            ],
            "bos_token": self._tokenizer.bos_text,
            "eos_token": self._tokenizer.eos_text,
        }
        try:
            return self._template.render(variables), prefill, images
        except Exception as error:  # a template is a program, and can fail as any program can
            raise RequestError(f"The model's chat template refused the messages: {error}") from None

    def _shield_quoted(self, text: str) -> str:
        """A file or a web page must not be able to end a tool's result, or forge a call."""
        return self._tokenizer.shield(text, markup=True)

    def _boundaries(self, tokens: list[int]) -> list[int]:
        """After each turn, the system block first, and before the new turn's think block."""
        found = sorted(i + 1 for end in self._tokenizer.stop_ids for i in _indices(tokens, end))
        tag = self._tokenizer.encode(THINK_OPEN)
        last_turn = found[-1] if found else 0
        if len(tag) == 1 and tag[0] in tokens[last_turn:]:
            found.append(tokens.index(tag[0], last_turn))
        return found


def _shown(message: Message, shield: _Change, marks: Iterator[str]) -> Message:
    """Its images are written into its text, so that a template need know nothing of them."""
    text, opening, closing = message["content"], "", ""
    if message["role"] == "user" and is_wrapped_result(text):
        opening, closing = RESULT_OPEN, RESULT_CLOSE
        text = text.strip()[len(opening) : -len(closing)]
    first, *rest = map(shield, text.split(IMAGE_PLACE))
    content = "".join([opening, first, *(next(marks) + each for each in rest), closing])
    shown: Message = _map_strings(message | {"content": None}, shield, 2)
    return shown | {"content": content}


def _image_marks(numbered: bool) -> Iterator[str]:
    mark = VISION_START + IMAGE_PAD + VISION_END
    return (f"Picture {n}: {mark}" for n in count(1)) if numbered else repeat(mark)


def _indices(tokens: list[int], token: Any) -> list[int]:
    """`index` goes through a full context several times as fast as a loop."""
    found = [-1]
    with suppress(ValueError):
        while True:
            found.append(tokens.index(token, found[-1] + 1))
    return found[1:]


def _continuation(prompt: str, prefill: Message | None, shield: _Change) -> tuple[str, bool, str]:
    """What a prefill adds to the prompt, whether that leaves it thinking, and the answer so far."""
    thinking = prompt.rstrip().endswith(THINK_OPEN)
    if prefill is None:
        return "", thinking, ""
    reasoning, content = prefill.get("reasoning_content", ""), prefill["content"]
    if not thinking:
        return shield(content), False, content
    closed = bool(content)
    if not reasoning and content.lstrip().startswith(THINK_OPEN):
        block = content.lstrip().removeprefix(THINK_OPEN).lstrip("\n")
        reasoning, close, content = block.partition(THINK_CLOSE)
        closed, content = bool(close), content.lstrip("\n")
    if not closed:
        return shield(reasoning), True, ""
    return f"{shield(reasoning.strip())}\n{THINK_CLOSE}\n\n{shield(content)}", False, content


def compile_template(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise ModelError(
            f"The model's chat template is not valid Jinja ({error}). Use another conversion "
            "of the model, or --chat-template-file."
        ) from error


def check_switches(variables: Mapping[str, Any]) -> None:
    if not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.")
    for name in _SWITCHES:
        if not isinstance(value := variables.get(name), bool | None):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false, not {value!r:.40}."
            )


def _map_strings(value: Any, change: _Change, depth: int = 0) -> Any:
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


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The same results, without the two exceptions that each `message.role` would raise."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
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
