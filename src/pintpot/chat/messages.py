"""Messages as clients send them, put into the form that chat templates accept."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pintpot.chat.images import IMAGE_PARTS, IMAGE_PLACE, NO_TOWER, image_source, is_other_format
from pintpot.chat.parser import THINK_CLOSE, THINK_OPEN
from pintpot.chat.tokenizer import scrub
from pintpot.chat.tools import function_of
from pintpot.errors import RequestError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Claude Code starts its system prompt with this, and a value in it differs on every request.
_BILLING_LINE = re.compile(
    r"\A\s*x-anthropic-billing-header:(?:[^;=\n]*=[^;\n]*(?:;|$))*\s*", re.MULTILINE
)
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"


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
    prefill: bool = False  # continue the last message, if it is the assistant's


class Lines(list[Any]):
    """A message's parts, where each text after another starts a new line."""


class _Image(NamedTuple):
    source: object


def normalize_messages(messages: Sequence[Mapping[str, Any]], sees: bool = False) -> list[Message]:
    """At most one system message, which comes first; a user message; all content as text.

    A message with images lists their sources in `images`, and has an `IMAGE_PLACE` for each.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    rest = [_message(message, f"messages[{i}]", sees) for i, message in enumerate(messages)]
    leading = next((i for i, m in enumerate(rest) if m["role"] != "system"), len(rest))
    if any("images" in m for i, m in enumerate(rest) if i < leading or m["role"] == "assistant"):
        raise RequestError(
            "The model takes no image in the system prompt, or from the assistant. Put it in a "
            "message from the user."
        )
    system = "\n\n".join(m["content"] for m in rest[:leading] if m["content"])
    rest = rest[leading:]
    _order_tool_results(rest)
    # Moving a late system message to the top would change the prompt's start, and miss the cache.
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    if _lacks_a_question(rest):
        rest.insert(0, {"role": "user", "content": ""})
    return [{"role": "system", "content": system}, *rest] if leading else rest


def _lacks_a_question(messages: list[Message]) -> bool:
    """As an agent's compacted history can. A later one must not change the prompt's start."""
    for message in messages:
        if message["role"] == "tool" or "tool_calls" in message:
            break
        if message["role"] == "user" and not is_wrapped_result(message["content"]):
            return False
    return True


def is_wrapped_result(text: str) -> bool:
    """Whether a user message is a tool's result, in the tags that Qwen's template looks for."""
    text = text.strip()
    return text.startswith(RESULT_OPEN) and text.endswith(RESULT_CLOSE)


def wrap_tools(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """In the shape that models were trained on."""
    return [
        tool
        if "function" in tool
        else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in tools
    ]


def _message(message: object, where: str, sees: bool) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} must be an object whose role is one of {', '.join(_ROLES)}.")
    role = "system" if message["role"] == "developer" else message["role"]
    if role == "user" and message.get("images"):  # Ollama's form
        raise RequestError(
            f"{where}.images is not read. Put each image in the content, as a part like "
            '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
        )
    content = message.get("content")
    if role == "assistant" and isinstance(content, list | tuple):
        content = [_assistant_part(part) for part in content]
    parts = _parts(content, f"{where}.content", role == "tool", sees)
    if role == "system":
        parts = [_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in parts]
    text = "".join(scrub(part) if isinstance(part, str) else IMAGE_PLACE for part in parts)
    result: Message = {"role": role, "content": text}
    if images := [part.source for part in parts if isinstance(part, _Image)]:
        result["images"] = images
    for key in ("name", "tool_call_id"):
        if isinstance(message.get(key), str):
            result[key] = message[key]
    if role != "assistant":
        return result
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        result["reasoning_content"] = reasoning
    elif _only_mentions_thinking(result["content"]):
        result["reasoning_content"] = ""  # or the template cuts the answer at the tag
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return result


def _assistant_part(part: object) -> object:
    """A history begun with another model can hold its refusals and its thoughts."""
    if not isinstance(part, Mapping):
        return part
    if part.get("type") == "refusal":
        return part.get("refusal")
    return "" if part.get("type") in ("thinking", "redacted_thinking", "reasoning") else part


def _only_mentions_thinking(text: str) -> bool:
    has_block = text.lstrip().startswith(THINK_OPEN) or f"\n{THINK_CLOSE}\n" in text
    return THINK_CLOSE in text and not has_block


def _parts(content: object, where: str, from_tool: bool, sees: bool) -> list[str | _Image]:
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string, a list of parts, or null.")
    if not isinstance(content, Lines):
        return [_part(part, f"{where}[{i}]", from_tool, sees) for i, part in enumerate(content)]
    parts: list[str | _Image] = []
    for part in (_part(each, "A message's part", from_tool, sees) for each in content):
        follows_text = parts and isinstance(parts[-1], str)
        parts.append(f"\n{part}" if follows_text and isinstance(part, str) else part)
    return parts


def _part(part: object, where: str, from_tool: bool, sees: bool) -> str | _Image:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        # A result stays in the history, so refusing it would end the conversation for good.
        if sees and kind in IMAGE_PARTS:
            if is_other_format(source := image_source(part)) and from_tool:
                return f"[{kind} left out: this model reads only PNG, JPEG and WebP]"
            return _Image(source)
        if kind not in _TEXT_PARTS:
            reads = "reads only text and images" if sees else "reads only text"
            if from_tool and isinstance(kind, str):
                return f"[{kind} left out: this model {reads}]"
            if kind in IMAGE_PARTS:
                raise RequestError(NO_TOWER)
            raise RequestError(
                f"{where} has type {kind!r:.40}, but this model {reads}. Leave out audio, video "
                "and files."
            )
        if isinstance(text := part.get("text"), str):
            return text
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}.')


def _call(call: Any, where: str) -> Message:
    function = function_of(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _decode_arguments(arguments)
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{where}.function.arguments must be a JSON object, or one in a string.")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": named}


def _decode_arguments(text: str) -> object:
    """Clients send back calls that were cut short. Refusing one would end the conversation."""
    for ending in ("", '"}', "null}"):  # inside a string, or before any other value
        with suppress(ValueError, RecursionError):
            value = json.loads(text + ending, strict=False)
            return {} if value is None else value
    return None if text.strip() else {}


def _order_tool_results(messages: list[Message]) -> None:
    """The prompt ties results to calls by position alone; clients send them as they finish."""
    for i, message in enumerate(messages):
        if not (place := {call["id"]: n for n, call in enumerate(message.get("tool_calls", ()))}):
            continue
        spots = []
        for spot in range(i + 1, len(messages)):
            if messages[spot].get("tool_call_id") in place:
                spots.append(spot)
            elif messages[spot]["role"] != "system":  # reminders can come between results
                break
        results = sorted((messages[spot] for spot in spots), key=lambda m: place[m["tool_call_id"]])
        for spot, result in zip(spots, results, strict=True):
            messages[spot] = result
