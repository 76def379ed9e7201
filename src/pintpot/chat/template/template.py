"""From a conversation to its prompt, through the model's own chat template."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, repeat
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.chat.formats import ChatFormat, built_in_template, format_of
from pintpot.chat.formats.base import INLINE_CLOSE, INLINE_OPEN, OwnTurns
from pintpot.chat.images import IMAGE_PAD, IMAGE_PLACE, UNREADABLE_IMAGE, VISION_END, VISION_START
from pintpot.chat.messages import (
    Conversation,
    Image,
    Message,
    is_wrapped_result,
    normalize_messages,
    wrap_tools,
)
from pintpot.chat.template import renderer
from pintpot.chat.template.capabilities import TemplateCapabilities
from pintpot.chat.template.own_turns import as_turns, plain_tool
from pintpot.chat.template.polyfills import (
    apply_polyfills,
    with_reasoning_apart,
    with_thinking_preserved,
)
from pintpot.chat.tokenizer.tokenizer import Tokenizer
from pintpot.chat.tools import MAX_NESTING, read_tools
from pintpot.errors import ModelError, RequestError

# Templates test these with `is false` and `is true`, so "false" or 0 would be ignored.
_BOOLEAN_KWARGS = ("enable_thinking", "preserve_thinking")

_MARK = "\ud802"  # where the history starts. No text can forge it, as with IMAGE_PLACE

_Escape = Callable[[str], str]

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Prompt:
    tokens: NDArray[np.int32]
    thinking: bool  # whether it ends inside a think block, so that the output starts as reasoning
    boundaries: list[int]  # lengths of the prefixes after which clients rewrite history
    answer_start: str  # what a prefill has already said
    images: Sequence[tuple[int, Image]] = ()  # with the index of each one's placeholder
    may_think: bool = False  # whether it leaves the model to open a think block
    in_text: bool = False  # whether it has the header of a text answer, in a format with one


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, has_vision: bool = False) -> None:
        self.source = source or built_in_template(tokenizer.added) or _CHATML
        self.format = format_of(self.source)
        self._caps = TemplateCapabilities(self.source, self._run, self.format.efforts)
        self._has_vision = has_vision
        self._tokenizer = tokenizer
        try:
            renderer.shared.check(self.source)
        except renderer.RenderError as error:
            raise ModelError(
                f"The model's chat template {error}. Use another conversion of the model, or "
                "--chat-template-file."
            ) from None

    def render(self, conversation: Conversation) -> str:
        """The prompt as text, for people to read. Nothing in it is escaped."""
        text, prefill, _ = self._render(conversation, str, str)
        return text + _continuation(text, prefill, str, self.format, bool(conversation.tools))[0]

    def encode(
        self,
        conversation: Conversation,
        context: int | None = None,
        unreadable: Collection[int] = (),
    ) -> Prompt:
        """Only the template can write control tokens. `context` is as in `Tokenizer.encode`.

        The `unreadable` images, counted from 0, become notes.
        """
        tokenizer, fmt = self._tokenizer, self.format
        escapers = cache(tokenizer.escape), cache(self._escape_untrusted)  # most strings are keys
        text, prefill, images = self._render(conversation, *escapers, unreadable)
        has_tools = bool(conversation.tools)
        more, thinking, said = _continuation(text, prefill, tokenizer.escape, fmt, has_tools)
        tokens = tokenizer.encode_escaped(text + more, context)
        places = np.flatnonzero(tokens == tokenizer.image_id).tolist() if images else []
        if len(places) != len(images):
            raise RequestError(
                f"The messages hold {len(images)} images, but the model's chat template and "
                f"vocabulary place {len(places)}. Use the model's own template."
            )
        placed = list(zip(places, images, strict=True))
        decided = thinking or prefill is not None or text.rstrip().endswith(fmt.think_close)
        may_think = fmt.can_think(self.source) and not (decided or fmt.turns)
        in_text = bool(fmt.text_open) and fmt.text_open in more
        return Prompt(tokens, thinking, self._boundaries(tokens), said, placed, may_think, in_text)

    def _render(
        self,
        conversation: Conversation,
        escape: _Escape,
        escape_untrusted: _Escape,
        unreadable: Collection[int] = (),
    ) -> tuple[str, Message | None, list[Image]]:
        """The prompt up to the answer, the message that it continues if any, and the images."""
        read_tools(conversation.tools)
        check_switches(conversation.template_kwargs)
        messages = normalize_messages(conversation.messages, self._has_vision, self.format)
        unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        prefill = messages.pop() if conversation.prefill and unfinished else None
        images = _take_images(messages, unreadable)
        tools = wrap_tools(conversation.tools or ())
        given = dict(conversation.template_kwargs)
        effort = given.pop("reasoning_effort", None)
        if own := self.format.turns:
            messages, tools = (
                list(map(with_reasoning_apart, messages)),
                list(map(plain_tool, tools)),
            )
            if given.get("enable_thinking") is None:  # to ask for an effort is to ask for thinking
                given["enable_thinking"] = own.thinks or effort not in (None, "none")
        else:
            messages = self._polyfilled(messages, tools, given)
        given["tools"] = tools or None
        if effort is not None and (level := self._caps.nearest_effort(_as_data(effort, escape))):
            given["reasoning_effort"] = level
        placeholders = _image_placeholders(bool(conversation.template_kwargs.get("add_vision_id")))
        variables = _as_data(given, escape) | {"messages": []}
        for message in messages:
            escaper = escape_untrusted if message["role"] in ("user", "tool") else escape
            variables["messages"].append(_for_template(message, escaper, placeholders, self.format))
        try:
            return (
                self._with_turns(own, variables) if own else self._run(variables),
                prefill,
                images,
            )
        except renderer.RenderError as error:
            raise RequestError(
                f"The model's chat template {error}. If the messages are sound, give another "
                "with --chat-template-file."
            ) from None

    def _polyfilled(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]], given: Mapping[str, Any]
    ) -> list[Message]:
        caps, fmt = self._caps, self.format
        if fmt.can_think(self.source) and caps.shows_reasoning:
            messages = list(map(with_reasoning_apart, messages))
            if given.get("preserve_thinking") and caps.cannot_preserve_thinking:
                thinking = given.get("enable_thinking") is not False
                messages = with_thinking_preserved(messages, fmt, thinking)
        return apply_polyfills(messages, tools, fmt, caps)

    def _with_turns(self, own: OwnTurns, variables: dict[str, Any]) -> str:
        messages, thinking = variables["messages"], variables["enable_thinking"]
        system = messages[: messages[0]["role"] == "system"]
        text = self._run(variables | {"messages": [*system, {"role": "user", "content": _MARK}]})
        before, shown, _ = text.rpartition(_MARK)
        if not shown or own.start not in before:
            raise renderer.RenderError(f"does not start the user's turn with {own.start}")
        preserve = bool(variables.get("preserve_thinking"))
        turns = list(as_turns(messages[len(system) :], thinking, preserve))
        return before.rpartition(own.start)[0] + "".join(own.write(turns, thinking))

    def _run(self, variables: dict[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "documents": None, "tools": None}
        ends = {"bos_token": self._tokenizer.bos_text, "eos_token": self._tokenizer.eos_text}
        return renderer.shared.render(self.source, usual | variables | ends)

    def _escape_untrusted(self, text: str) -> str:
        """A file or a web page must not be able to end a tool's result, or forge a call."""
        return self._tokenizer.escape(text, markup=True)

    def _boundaries(self, tokens: NDArray[np.int32]) -> list[int]:
        """Where clients rewrite history: after each turn, and before the new turn's think block."""
        tokenizer, own = self._tokenizer, self.format.turns
        ends = [*tokenizer.stop_ids, *(tokenizer.encode(own.end)[:1] if own else ())]
        found: list[int] = (np.flatnonzero(np.isin(tokens, ends)) + 1).tolist()
        found = found[bool(own and own.has_own_system_turn) :]  # the first ends the system prompt
        tag = tokenizer.encode(self.format.think_open)
        last_turn = found[-1] if found else 0
        if (own or len(tag) == 1) and (places := np.flatnonzero(tokens[last_turn:] == tag[0])).size:
            found.append(last_turn + int(places[0]))
        return found


def _for_template(
    message: Message, escape: _Escape, placeholders: Iterator[str], fmt: ChatFormat
) -> Message:
    """Escaped, and with its images as placeholders, so that a template need not handle them."""
    text, opening, closing = message["content"], "", ""
    if message["role"] == "user" and is_wrapped_result(text, fmt):
        opening, closing = fmt.result_open, fmt.result_close
        text = text.strip()[len(opening) : -len(closing)]
    first, *rest = map(escape, text.split(IMAGE_PLACE))
    content = "".join([opening, first, *(next(placeholders) + each for each in rest), closing])
    result: Message = _as_data(message | {"content": None}, escape, 2)
    return result | {"content": content}


def _take_images(messages: list[Message], unreadable: Collection[int]) -> list[Image]:
    answered = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    kept, numbers = [], count()
    for place, message in enumerate(messages):
        if images := message.pop("images", ()):
            first, *rest = message["content"].split(IMAGE_PLACE)
            parts = [first]
            for image, text in zip(images, rest, strict=True):
                if next(numbers) in unreadable:
                    parts += UNREADABLE_IMAGE, text
                else:
                    parts += IMAGE_PLACE, text
                    kept.append(image._replace(unanswered=place > answered))
            message["content"] = "".join(parts)
    return kept


def _image_placeholders(numbered: bool) -> Iterator[str]:
    placeholder = VISION_START + IMAGE_PAD + VISION_END
    return (f"Picture {n}: {placeholder}" for n in count(1)) if numbered else repeat(placeholder)


def _continuation(
    prompt: str, prefill: Message | None, escape: _Escape, fmt: ChatFormat, has_tools: bool
) -> tuple[str, bool, str]:
    """What a prefill adds to the prompt, whether that leaves it thinking, and the answer so far."""
    thinking = prompt.rstrip().endswith(fmt.think_open.rstrip())
    if prefill is None:
        return "" if thinking or has_tools else fmt.text_open, thinking, ""
    reasoning, content = prefill.get("reasoning_content", ""), prefill["content"]
    if not thinking:
        return fmt.text_open + escape(content), False, content
    closed = bool(content)
    if not reasoning and content.lstrip().startswith(INLINE_OPEN):
        block = content.lstrip().removeprefix(INLINE_OPEN).lstrip("\n")
        reasoning, close, content = block.partition(INLINE_CLOSE)
        closed, content = bool(close), content.lstrip("\n")
    if not closed:
        return escape(reasoning), True, ""
    between = fmt.end_of_reasoning + fmt.text_open
    return escape(reasoning.strip()) + between + escape(content), False, content


def check_switches(variables: Mapping[str, Any]) -> None:
    if not isinstance(variables, Mapping):
        raise RequestError("chat_template_kwargs must be an object.")
    for name in _BOOLEAN_KWARGS:
        if not isinstance(value := variables.get(name), bool | None):
            raise RequestError(
                f"chat_template_kwargs.{name} must be true or false, not {value!r:.40}."
            )


def _as_data(value: Any, escape: _Escape, depth: int = 0) -> Any:
    """The value in JSON's types, with all text escaped. Python's callers can give other types."""
    if depth > MAX_NESTING:
        raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str):
        return escape(str.__str__(value))  # an enum's member becomes its text
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, dict | Mapping):  # the first is far quicker to check
        return {escape(str(k)): _as_data(v, escape, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_data(item, escape, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _as_data(value.tolist(), escape, depth + 1)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return escape(str(value))
