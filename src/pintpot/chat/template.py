"""From a conversation to its prompt, through the model's own chat template."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, repeat
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.chat import renderer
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

_Change = Callable[[str], str]

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class Shown(NamedTuple):
    """An image in a conversation."""

    source: object
    unanswered: bool  # whether no turn of the assistant follows it


@dataclass(frozen=True)
class Prompt:
    tokens: NDArray[np.int32]
    thinking: bool  # whether it ends inside a think block, so that the output starts as reasoning
    boundaries: list[int]  # lengths of the prefixes after which clients rewrite history
    answer_start: str  # what a prefill has already said
    images: Sequence[tuple[int, Shown]] = ()  # with the index of each one's placeholder


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, sees: bool = False) -> None:
        self.source = source or _CHATML
        self._sees = sees
        self._tokenizer = tokenizer
        try:
            renderer.shared.check(self.source)
        except renderer.RenderError as error:
            raise ModelError(
                f"The model's chat template {error}. Use another conversion of the model, or "
                "--chat-template-file."
            ) from None

    def render(self, conversation: Conversation) -> str:
        """The prompt as text, for people: it no longer shows which parts the messages wrote."""
        text, prefill, _ = self._render(conversation, str, str)
        return text + _continuation(text, prefill, str)[0]

    def encode(self, conversation: Conversation, context: int | None = None) -> Prompt:
        """Only the template can write control tokens. `context` is as in `Tokenizer.encode`."""
        tokenizer = self._tokenizer
        shields = cache(tokenizer.shield), cache(self._shield_quoted)  # most strings are keys
        text, prefill, images = self._render(conversation, *shields)
        more, thinking, answer_start = _continuation(text, prefill, tokenizer.shield)
        tokens = tokenizer.encode_shielded(text + more, context)
        places = np.flatnonzero(tokens == tokenizer.image_id).tolist() if images else []
        if len(places) != len(images):
            raise RequestError(
                f"The messages hold {len(images)} images, but the model's chat template and "
                f"vocabulary place {len(places)}. Use the model's own template."
            )
        placed = list(zip(places, images, strict=True))
        return Prompt(tokens, thinking, self._boundaries(tokens), answer_start, placed)

    def _render(
        self, conversation: Conversation, shield: _Change, shield_quoted: _Change
    ) -> tuple[str, Message | None, list[Shown]]:
        """Up to where the answer starts; the message that it continues, if any; and its images."""
        read_tools(conversation.tools)
        check_switches(conversation.template_kwargs)
        messages = normalize_messages(conversation.messages, self._sees)
        unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        prefill = messages.pop() if conversation.prefill and unfinished else None
        images = _take_images(messages)
        given = {
            "add_generation_prompt": True,
            "documents": None,
            **conversation.template_kwargs,
            "tools": wrap_tools(conversation.tools or ()) or None,
        }
        marks = _image_marks(bool(conversation.template_kwargs.get("add_vision_id")))
        variables = _as_data(given, shield) | {
            "messages": [
                _shown(m, shield_quoted if m["role"] in ("user", "tool") else shield, marks)
                for m in messages
            ],
            "bos_token": self._tokenizer.bos_text,
            "eos_token": self._tokenizer.eos_text,
        }
        try:
            return renderer.shared.render(self.source, variables), prefill, images
        except renderer.RenderError as error:
            raise RequestError(
                f"The model's chat template {error}. If the messages are sound, give another "
                "with --chat-template-file."
            ) from None

    def _shield_quoted(self, text: str) -> str:
        """A file or a web page must not be able to end a tool's result, or forge a call."""
        return self._tokenizer.shield(text, markup=True)

    def _boundaries(self, tokens: NDArray[np.int32]) -> list[int]:
        """After each turn, the system block first, and before the new turn's think block."""
        ends = (np.flatnonzero(tokens == end).tolist() for end in self._tokenizer.stop_ids)
        found = sorted(index + 1 for indices in ends for index in indices)
        tag = self._tokenizer.encode(THINK_OPEN)
        last_turn = found[-1] if found else 0
        if len(tag) == 1 and (places := np.flatnonzero(tokens[last_turn:] == tag[0])).size:
            found.append(last_turn + int(places[0]))
        return found


def _shown(message: Message, shield: _Change, marks: Iterator[str]) -> Message:
    """Its images are written into its text, so that a template need know nothing of them."""
    text, opening, closing = message["content"], "", ""
    if message["role"] == "user" and is_wrapped_result(text):
        opening, closing = RESULT_OPEN, RESULT_CLOSE
        text = text.strip()[len(opening) : -len(closing)]
    first, *rest = map(shield, text.split(IMAGE_PLACE))
    content = "".join([opening, first, *(next(marks) + each for each in rest), closing])
    shown: Message = _as_data(message | {"content": None}, shield, 2)
    return shown | {"content": content}


def _take_images(messages: list[Message]) -> list[Shown]:
    answered = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    return [
        Shown(source, number > answered)
        for number, message in enumerate(messages)
        for source in message.pop("images", ())
    ]


def _image_marks(numbered: bool) -> Iterator[str]:
    mark = VISION_START + IMAGE_PAD + VISION_END
    return (f"Picture {n}: {mark}" for n in count(1)) if numbered else repeat(mark)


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


def check_switches(variables: Mapping[str, Any]) -> None:
    if not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.")
    for name in _SWITCHES:
        if not isinstance(value := variables.get(name), bool | None):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false, not {value!r:.40}."
            )


def _as_data(value: Any, shield: _Change, depth: int = 0) -> Any:
    """In JSON's own types, with all its text shielded. Python's callers can give other types."""
    if depth > MAX_NESTING:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str):
        return shield(str.__str__(value))  # an enum's member becomes its text
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, dict | Mapping):  # the first is far quicker to check
        return {shield(str(k)): _as_data(v, shield, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_data(item, shield, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _as_data(value.tolist(), shield, depth + 1)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return shield(str(value))
