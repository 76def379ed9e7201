"""Polyfills for a template that leaves tools, calls or results out of the prompt.

A model that is not shown its own call makes it again.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats import ChatFormat
from pintpot.chat.formats.base import INLINE_CLOSE, INLINE_OPEN
from pintpot.chat.messages import Message
from pintpot.chat.template.capabilities import TemplateCapabilities


def apply_polyfills(
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]],
    fmt: ChatFormat,
    caps: TemplateCapabilities,
) -> list[Message]:
    result = [_polyfilled(message, fmt, caps) for message in messages]
    if not (tools and fmt.tools_prompt) or caps.supports_tools:
        return result
    listed = (json.dumps(each["function"], ensure_ascii=False, default=str) for each in tools)
    text = fmt.tools_prompt.replace("{tools}", "\n".join(listed))
    if result[0]["role"] == "system":
        text = f"{result.pop(0)['content']}\n\n{text}".lstrip()
    return [{"role": "system", "content": text}, *result]


def with_reasoning_apart(message: Message) -> Message:
    """For a client that keeps the reasoning in the content. Newer templates do not look there."""
    text = message["content"].lstrip()
    if message["role"] != "assistant" or not text.startswith(INLINE_OPEN):
        return message
    reasoning, closed, content = text.removeprefix(INLINE_OPEN).partition(INLINE_CLOSE)
    if not closed:
        return message
    reasoning = reasoning.removeprefix("\n").removesuffix("\n")
    return message | {"reasoning_content": reasoning, "content": content.lstrip("\n")}


def with_thinking_preserved(
    messages: list[Message], fmt: ChatFormat, thinking: bool
) -> list[Message]:
    """Calls keep their think block, so that the user's next message rewrites none of them."""
    newest = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=0)

    def preserved(place: int, message: Message) -> Message:
        # With thinking off the block was empty, and a line break is enough to get it written.
        reasoning = message.get("reasoning_content") or "\n" * (not thinking)
        if not (reasoning and "tool_calls" in message):
            return message
        if place > newest:
            return message | {"reasoning_content": reasoning}
        block = f"{fmt.think_open}\n{reasoning.strip()}{fmt.end_of_reasoning}"
        written = _with_calls_written(message, fmt)
        return written | {"reasoning_content": "", "content": block + written["content"]}

    return list(starmap(preserved, enumerate(messages)))


def _with_calls_written(message: Message, fmt: ChatFormat) -> Message:
    made = [ToolCall(**call["function"], id=call["id"]) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if (text := message["content"]).startswith("\n"):  # as only text after the calls does
        return rest | {"content": fmt.write_calls("", made) + text}
    return rest | {"content": fmt.write_calls(text, made)}


def _polyfilled(message: Message, fmt: ChatFormat, caps: TemplateCapabilities) -> Message:
    if message["role"] == "tool" and not caps.supports_tool_responses:
        return message | {"role": "user"}
    if not (calls := message.get("tool_calls")):
        return message
    if not caps.supports_tool_calls:
        return _with_calls_written(message, fmt)
    if caps.prints_python_literals:
        return message | {"tool_calls": list(map(_with_json_literals, calls))}
    return message


def _with_json_literals(call: Message) -> Message:
    function = call["function"]
    arguments = {
        key: json.dumps(value) if isinstance(value, bool | None) else value
        for key, value in function["arguments"].items()
    }
    return call | {"function": function | {"arguments": arguments}}
