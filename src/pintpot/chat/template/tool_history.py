"""Makes up for a template that leaves tools, calls or results out of the prompt.

A model that is not shown its own call makes it again.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats import ChatFormat
from pintpot.chat.messages import Message
from pintpot.chat.template.probing import Habits


def with_tools_shown(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: ChatFormat, habits: Habits
) -> list[Message]:
    shown = [_shown(message, form, habits) for message in messages]
    if not (tools and form.tools_prompt) or habits.shows_tools:
        return shown
    listed = (json.dumps(each["function"], ensure_ascii=False, default=str) for each in tools)
    text = form.tools_prompt.replace("{tools}", "\n".join(listed))
    if shown[0]["role"] == "system":
        text = f"{shown.pop(0)['content']}\n\n{text}".lstrip()
    return [{"role": "system", "content": text}, *shown]


def _shown(message: Message, form: ChatFormat, habits: Habits) -> Message:
    if message["role"] == "tool" and not habits.shows_results:
        return message | {"role": "user"}
    if not (calls := message.get("tool_calls")):
        return message
    if not habits.shows_calls:
        made = [ToolCall(**call["function"], id=call["id"]) for call in calls]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if (text := message["content"]).startswith("\n"):  # as only text after the calls does
            return rest | {"content": form.write_calls("", made) + text}
        return rest | {"content": form.write_calls(text, made)}
    if habits.spells_as_python:
        return message | {"tool_calls": list(map(_spelt_as_json, calls))}
    return message


def _spelt_as_json(call: Message) -> Message:
    function = call["function"]
    arguments = {
        key: json.dumps(value) if isinstance(value, bool | None) else value
        for key, value in function["arguments"].items()
    }
    return call | {"function": function | {"arguments": arguments}}
