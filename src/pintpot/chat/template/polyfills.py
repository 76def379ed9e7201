"""Polyfills for a template that leaves tools, calls or results out of the prompt.

A model that is not shown its own call makes it again.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats import ChatFormat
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


def _polyfilled(message: Message, fmt: ChatFormat, caps: TemplateCapabilities) -> Message:
    if message["role"] == "tool" and not caps.supports_tool_responses:
        return message | {"role": "user"}
    if not (calls := message.get("tool_calls")):
        return message
    if not caps.supports_tool_calls:
        made = [ToolCall(**call["function"], id=call["id"]) for call in calls]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if (text := message["content"]).startswith("\n"):  # as only text after the calls does
            return rest | {"content": fmt.write_calls("", made) + text}
        return rest | {"content": fmt.write_calls(text, made)}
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
