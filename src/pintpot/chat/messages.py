"""Messages as clients send them, put into the form that chat templates accept."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pintpot.errors import RequestError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")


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


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """At most one system message, which comes first; a user message; all content as text."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    rest = [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
    leading = next((i for i, m in enumerate(rest) if m["role"] != "system"), len(rest))
    system = "\n\n".join(m["content"] for m in rest[:leading] if m["content"])
    # Moving a late system message to the top would change the prompt's start, and miss the cache.
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest[leading:]]
    if not any(m["role"] == "user" for m in rest):  # as an agent's compacted history can be
        rest.insert(0, {"role": "user", "content": ""})
    _order_tool_results(rest)
    return [{"role": "system", "content": system}, *rest] if leading else rest


def check_tools(tools: Sequence[Mapping[str, Any]]) -> None:
    if not isinstance(tools, Sequence):
        raise RequestError("tools must be a list.")
    for i, tool in enumerate(tools):
        _function(tool, f"tools[{i}]")


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} must be an object whose role is one of {', '.join(_ROLES)}.")
    role = "system" if message["role"] == "developer" else message["role"]
    result: Message = {"role": role, "content": _text(message.get("content"), f"{where}.content")}
    for key in ("name", "tool_call_id"):
        if isinstance(message.get(key), str):
            result[key] = message[key]
    if role != "assistant":
        return result
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        result["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return result


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string, a list of parts, or null.")
    return "".join(_part(part, f"{where}[{i}]") for i, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in _TEXT_PARTS:
            raise RequestError(
                f"{where} has type {kind!r:.40}, but pintpot reads only text. Leave out images, "
                "audio and files."
            )
        if isinstance(text := part.get("text"), str):
            return text
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}.')


def _function(item: object, where: str) -> Mapping[str, Any]:
    function = item.get("function", item) if isinstance(item, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]:
        return function
    raise RequestError(f"{where} must be an object with a function.name.")


def _call(call: Any, where: str) -> Message:
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{where}.function.arguments must be a JSON object, or one in a string.")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": named}


def _order_tool_results(messages: list[Message]) -> None:
    """The prompt ties results to calls by position alone; clients send them as they finish."""
    for i, message in enumerate(messages):
        place = {call["id"]: n for n, call in enumerate(message.get("tool_calls", ()))}
        end = i + 1
        while end < len(messages) and messages[end].get("tool_call_id") in place:
            end += 1
        messages[i + 1 : end] = sorted(
            messages[i + 1 : end], key=lambda m: place[m["tool_call_id"]]
        )
