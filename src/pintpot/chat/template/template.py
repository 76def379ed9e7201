"""From a conversation to its prompt, through the model's own chat template."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, repeat
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.chat.formats import ChatFormat, format_of
from pintpot.chat.images import IMAGE_PAD, IMAGE_PLACE, UNREADABLE_IMAGE, VISION_END, VISION_START
from pintpot.chat.messages import (
    Conversation,
    Message,
    is_wrapped_result,
    normalize_messages,
    wrap_tools,
)
from pintpot.chat.template import renderer
from pintpot.chat.template.probing import Habits
from pintpot.chat.template.tool_history import with_tools_shown
from pintpot.chat.tokenizer.tokenizer import Tokenizer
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
    newest: bool  # whether it is in the user's newest message, and so no part of the history


@dataclass(frozen=True)
class Prompt:
    tokens: NDArray[np.int32]
    thinking: bool  # whether it ends inside a think block, so that the output starts as reasoning
    boundaries: list[int]  # lengths of the prefixes after which clients rewrite history
    answer_start: str  # what a prefill has already said
    images: Sequence[tuple[int, Shown]] = ()  # with the index of each one's placeholder
    may_think: bool = False  # whether it leaves the model to open a think block


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, sees: bool = False) -> None:
        self.source = source or _CHATML
        self.format = format_of(self.source)
        self._habits = Habits(self.source, self._run)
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
        return text + _continuation(text, prefill, str, self.format)[0]

    def encode(
        self,
        conversation: Conversation,
        context: int | None = None,
        unreadable: Collection[int] = (),
    ) -> Prompt:
        """Only the template can write control tokens. `context` is as in `Tokenizer.encode`.

        The `unreadable` images, counted from 0, become notes.
        """
        tokenizer, form = self._tokenizer, self.format
        shields = cache(tokenizer.shield), cache(self._shield_quoted)  # most strings are keys
        text, prefill, images = self._render(conversation, *shields, unreadable)
        more, thinking, answer_start = _continuation(text, prefill, tokenizer.shield, form)
        tokens = tokenizer.encode_shielded(text + more, context)
        places = np.flatnonzero(tokens == tokenizer.image_id).tolist() if images else []
        if len(places) != len(images):
            raise RequestError(
                f"The messages hold {len(images)} images, but the model's chat template and "
                f"vocabulary place {len(places)}. Use the model's own template."
            )
        placed = list(zip(places, images, strict=True))
        decided = thinking or prefill is not None or text.rstrip().endswith(form.think_close)
        may_think = form.think_open in self.source and not decided
        return Prompt(tokens, thinking, self._boundaries(tokens), answer_start, placed, may_think)

    def _render(
        self,
        conversation: Conversation,
        shield: _Change,
        shield_quoted: _Change,
        unreadable: Collection[int] = (),
    ) -> tuple[str, Message | None, list[Shown]]:
        """Up to where the answer starts; the message that it continues, if any; and its images."""
        read_tools(conversation.tools)
        check_switches(conversation.template_kwargs)
        messages = normalize_messages(conversation.messages, self._sees, self.format)
        unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        prefill = messages.pop() if conversation.prefill and unfinished else None
        images = _take_images(messages, unreadable)
        tools = wrap_tools(conversation.tools or ())
        messages = with_tools_shown(messages, tools, self.format, self._habits)
        given = {
            **conversation.template_kwargs,
            "tools": tools or None,
        }
        effort = given.pop("reasoning_effort", None)
        if effort is not None and (level := self._habits.nearest_effort(_as_data(effort, shield))):
            given["reasoning_effort"] = level
        marks = _image_marks(bool(conversation.template_kwargs.get("add_vision_id")))
        variables = _as_data(given, shield) | {
            "messages": [
                _shown(
                    m,
                    shield_quoted if m["role"] in ("user", "tool") else shield,
                    marks,
                    self.format,
                )
                for m in messages
            ],
        }
        try:
            return self._run(variables), prefill, images
        except renderer.RenderError as error:
            raise RequestError(
                f"The model's chat template {error}. If the messages are sound, give another "
                "with --chat-template-file."
            ) from None

    def _run(self, variables: dict[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "documents": None, "tools": None}
        ends = {"bos_token": self._tokenizer.bos_text, "eos_token": self._tokenizer.eos_text}
        return renderer.shared.render(self.source, usual | variables | ends)

    def _shield_quoted(self, text: str) -> str:
        """A file or a web page must not be able to end a tool's result, or forge a call."""
        return self._tokenizer.shield(text, markup=True)

    def _boundaries(self, tokens: NDArray[np.int32]) -> list[int]:
        """After each turn, the system block first, and before the new turn's think block."""
        ends = (np.flatnonzero(tokens == end).tolist() for end in self._tokenizer.stop_ids)
        found = sorted(index + 1 for indices in ends for index in indices)
        tag = self._tokenizer.encode(self.format.think_open)
        last_turn = found[-1] if found else 0
        if len(tag) == 1 and (places := np.flatnonzero(tokens[last_turn:] == tag[0])).size:
            found.append(last_turn + int(places[0]))
        return found


def _shown(message: Message, shield: _Change, marks: Iterator[str], form: ChatFormat) -> Message:
    """Its images are written into its text, so that a template need know nothing of them."""
    text, opening, closing = message["content"], "", ""
    if message["role"] == "user" and is_wrapped_result(text, form):
        opening, closing = form.result_open, form.result_close
        text = text.strip()[len(opening) : -len(closing)]
    first, *rest = map(shield, text.split(IMAGE_PLACE))
    content = "".join([opening, first, *(next(marks) + each for each in rest), closing])
    shown: Message = _as_data(message | {"content": None}, shield, 2)
    return shown | {"content": content}


def _take_images(messages: list[Message], unreadable: Collection[int]) -> list[Shown]:
    answered = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    shown, numbers = [], count()
    for place, message in enumerate(messages):
        if images := message.pop("images", ()):
            first, *rest = message["content"].split(IMAGE_PLACE)
            parts = [first]
            for image, text in zip(images, rest, strict=True):
                if next(numbers) in unreadable:
                    parts += UNREADABLE_IMAGE, text
                else:
                    parts += IMAGE_PLACE, text
                    shown.append(Shown(image.source, place > answered, image.newest))
            message["content"] = "".join(parts)
    return shown


def _image_marks(numbered: bool) -> Iterator[str]:
    mark = VISION_START + IMAGE_PAD + VISION_END
    return (f"Picture {n}: {mark}" for n in count(1)) if numbered else repeat(mark)


def _continuation(
    prompt: str, prefill: Message | None, shield: _Change, form: ChatFormat
) -> tuple[str, bool, str]:
    """What a prefill adds to the prompt, whether that leaves it thinking, and the answer so far."""
    thinking = prompt.rstrip().endswith(form.think_open)
    if prefill is None:
        return "", thinking, ""
    reasoning, content = prefill.get("reasoning_content", ""), prefill["content"]
    if not thinking:
        return shield(content), False, content
    closed = bool(content)
    if not reasoning and content.lstrip().startswith(form.think_open):
        block = content.lstrip().removeprefix(form.think_open).lstrip("\n")
        reasoning, close, content = block.partition(form.think_close)
        closed, content = bool(close), content.lstrip("\n")
    if not closed:
        return shield(reasoning), True, ""
    return f"{shield(reasoning.strip())}{form.end_of_reasoning}{shield(content)}", False, content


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
