"""Messages as clients send them, put into the form that chat templates accept.

A client sends its history again on every turn, so a refusal would end the conversation for good.
Only the user's newest message can be refused for what it holds. Elsewhere, a note takes the place
of what the model cannot read.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pintpot.chat.formats import QWEN, ChatFormat
from pintpot.chat.images import (
    IMAGE_PARTS,
    IMAGE_PLACE,
    NO_VISION,
    UNREADABLE_IMAGE,
    image_source,
    is_other_format,
)
from pintpot.chat.schemas import mapping
from pintpot.chat.surrogates import scrub
from pintpot.chat.tools import MAX_NESTING, too_deep
from pintpot.errors import RequestError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# Other providers' parts. What they hold is either in the message's own fields, or theirs alone.
_IGNORED_PARTS = ("thinking", "reasoning", "tool_use", "tool_call", "function_call", "tool_result")
# Claude Code starts its system prompt with this, and a value in it differs on every request.
_BILLING_LINE = re.compile(
    r"\A\s*x-anthropic-billing-header:(?:[^;=\n]*=[^;\n]*(?:;|$))*\s*", re.MULTILINE
)


@dataclass(frozen=True)
class Conversation:
    """In OpenAI's shapes, and not yet checked."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # enable_thinking, ...
    tool_choice: str = "auto"  # auto, none or required
    allowed_tools: Sequence[str] | None = None  # names; one, with "required", forces that tool
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the settings and the template
    reasoning_budget: int | None = None  # tokens; 0 turns thinking off, and -1 is no limit
    reasoning_effort: str | None = None  # for templates that have levels
    prefill: bool = False  # continue the last message, if it is the assistant's


class LineParts(list[Any]):
    """A message's parts, where each text after another starts a new line."""


class Image(NamedTuple):
    source: object
    newest: bool  # whether it is in the user's newest message, and so no part of the history
    unanswered: bool = True  # whether no turn of the assistant follows it


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], has_vision: bool = False, fmt: ChatFormat = QWEN
) -> list[Message]:
    """At most one system message, which comes first; a user message; all content as text.

    A message with images lists them in `images`, and has an `IMAGE_PLACE` for each.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    roles = [_role(message, index) for index, message in enumerate(messages)]
    last = max((i for i, role in enumerate(roles) if role != "system"), default=0)
    leading = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
    rest = [
        _message(
            message, _Position(i, role, has_vision, i < leading, i == last and role == "user"), fmt
        )
        for i, (message, role) in enumerate(zip(messages, roles, strict=True))
    ]
    system = "\n\n".join(m["content"] for m in rest[:leading] if m["content"])
    rest = rest[leading:]
    _match_tool_results(rest)
    # Moving a late system message to the top would change the prompt's start, and miss the cache.
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    if _lacks_user_message(rest, fmt):
        rest.insert(0, {"role": "user", "content": ""})
    return [{"role": "system", "content": system}, *rest] if leading else rest


def _lacks_user_message(messages: list[Message], fmt: ChatFormat) -> bool:
    """True if no user message precedes the first call, as in an agent's compacted history."""
    for message in messages:
        if message["role"] == "tool" or "tool_calls" in message:
            break
        if message["role"] == "user" and not is_wrapped_result(message["content"], fmt):
            return False
    return True


def is_wrapped_result(text: str, fmt: ChatFormat) -> bool:
    """Whether a user message is a tool's result, in the tags that templates look for."""
    text = text.strip()
    return text.startswith(fmt.result_open) and text.endswith(fmt.result_close)


def wrap_tools(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The tools in the shape that models were trained on."""
    return [
        tool
        if "function" in tool
        else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in tools
    ]


class _Position(NamedTuple):
    """Where a message stands, which decides what it may hold."""

    number: int
    role: str
    has_vision: bool
    leading: bool  # in the system prompt
    newest: bool


def _role(message: object, index: int) -> str:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in (*_ROLES, *_ROLE_ALIASES):
        raise RequestError(
            f"messages[{index}] must be an object whose role is one of {', '.join(_ROLES)}."
        )
    return _ROLE_ALIASES.get(role, role)


def _message(message: Mapping[str, Any], place: _Position, fmt: ChatFormat) -> Message:
    role, parts = place.role, _parts(message.get("content"), place)
    if role == "user" and message.get("images"):  # Ollama's form
        if place.newest:
            raise RequestError(
                f"messages[{place.number}].images is not read. Put each image in the content, as a "
                'part like {"type": "image_url", "image_url": {"url": '
                '"data:image/png;base64,..."}}.'
            )
        parts.append(UNREADABLE_IMAGE)
    if role == "system":
        parts = [_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in parts]
    text = "".join(scrub(part) if isinstance(part, str) else IMAGE_PLACE for part in parts)
    result: Message = {"role": role, "content": text}
    if images := [part for part in parts if isinstance(part, Image)]:
        result["images"] = images
    for key in ("name", "tool_call_id"):
        if isinstance(message.get(key), str):
            result[key] = message[key]
    if role != "assistant":
        return result
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        result["reasoning_content"] = reasoning
    elif _only_mentions_thinking(text, fmt):
        result["reasoning_content"] = ""  # or the template cuts the answer at the tag
    if calls := message.get("tool_calls") or message.get("function_call"):
        listed = calls if isinstance(calls, list | tuple) else [calls]
        result["tool_calls"] = [_call(call) for call in listed]
    return result


def _only_mentions_thinking(text: str, fmt: ChatFormat) -> bool:
    has_block = text.lstrip().startswith(fmt.think_open) or f"\n{fmt.think_close}\n" in text
    return fmt.think_close in text and not has_block


def _parts(content: object, place: _Position) -> list[str | Image]:
    where = f"messages[{place.number}].content"
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        if place.newest:
            raise RequestError(f"{where} must be a string, a list of parts, or null.")
        content = [content]
    if not isinstance(content, LineParts):
        return [_part(part, f"{where}[{i}]", place) for i, part in enumerate(content)]
    parts: list[str | Image] = []
    for part in (_part(each, "A message's part", place) for each in content):
        follows_text = parts and isinstance(parts[-1], str)
        parts.append(f"\n{part}" if follows_text and isinstance(part, str) else part)
    return parts


def _part(part: object, where: str, place: _Position) -> str | Image:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and isinstance(kind := part.get("type", "text"), str):
        if kind in IMAGE_PARTS and place.has_vision:
            return _image(part, kind, place)
        if kind in _TEXT_PARTS or (kind == "refusal" and not place.newest):
            if isinstance(text := part.get("text", part.get("refusal")), str):
                return text
        elif place.role == "assistant" and kind.endswith(_IGNORED_PARTS):
            return ""
        else:
            reads = "reads only text and images" if place.has_vision else "reads only text"
            if not place.newest:
                return f"[{kind:.40} left out: this model {reads}]"
            if kind in IMAGE_PARTS:
                raise RequestError(NO_VISION)
            raise RequestError(
                f"{where} has type {kind!r:.40}, but this model {reads}. Leave out audio, video "
                "and files."
            )
    if place.newest:
        raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}.')
    if part is None or too_deep(part):
        return ""
    return json.dumps(part, ensure_ascii=False, default=str, skipkeys=True)  # a tool's own JSON


def _image(part: Mapping[str, Any], kind: str, place: _Position) -> str | Image:
    if place.leading or place.role == "assistant":
        return f"[{kind} left out: this model reads images only from the user and from tools]"
    try:
        source = image_source(part)
    except RequestError:
        if place.newest:
            raise
        return UNREADABLE_IMAGE
    if is_other_format(source) and not place.newest:
        return f"[{kind} left out: this model reads only PNG, JPEG and WebP]"
    return Image(source, place.newest)


def _call(given: object) -> Message:
    call = mapping(given)
    if custom := mapping(call.get("custom")):  # its one argument is free text
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    else:
        function = dict(mapping(call.get("function", call)))
    arguments = function.get("arguments")
    for _ in range(2):  # some clients encode them twice
        arguments = _decode_arguments(arguments) if isinstance(arguments, str) else arguments
    readable = isinstance(arguments, Mapping) and not too_deep(arguments, MAX_NESTING - 10)
    name = str(function.get("name") or "unknown")
    named = {"name": name, "arguments": arguments if readable else {}}
    return {"id": str(call.get("id", "")), "type": "function", "function": named}


def _decode_arguments(text: str) -> object:
    """Clients send back calls that were cut short."""
    for ending in ("", '"}', "null}", "}"):  # inside a string, before a value, or after one
        with suppress(ValueError, RecursionError):
            return json.loads(text + ending, strict=False)
    return None


def _match_tool_results(messages: list[Message]) -> None:
    """Names each result for its call, and puts them in the calls' order.

    Most prompts tie them by position alone, and clients send results as they finish.
    """
    for i, message in enumerate(messages):
        if not (calls := message.get("tool_calls")):
            continue
        by_id = {call["id"]: n for n, call in enumerate(calls) if call["id"]}
        names = [call["function"]["name"] for call in calls]
        found: dict[int, int | None] = {}  # by its place in `messages`, each result's call
        for spot in range(i + 1, len(messages)):
            if messages[spot]["role"] == "tool":
                found[spot] = by_id.get(messages[spot].get("tool_call_id"))
            elif messages[spot]["role"] != "system":  # reminders can come between results
                break
        # Ollama's have no id, so they go by the tool's name or else by their order.
        unanswered = sorted(set(range(len(calls))) - set(found.values()))
        for spot in [spot for spot, call in found.items() if call is None][: len(unanswered)]:
            name = messages[spot].get("name")
            found[spot] = call = next((n for n in unanswered if names[n] == name), unanswered[0])
            unanswered.remove(call)
        matched = {spot: call for spot, call in found.items() if call is not None}
        ordered = sorted(matched, key=matched.__getitem__)
        results = [messages[spot] | {"name": names[matched[spot]]} for spot in ordered]
        for spot, result in zip(matched, results, strict=True):
            messages[spot] = result
