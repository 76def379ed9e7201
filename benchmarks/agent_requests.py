"""What a coding agent sends, in each dialect."""

import argparse
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]

SYSTEM = "You are a coding agent. Read a file before you change it, and keep to its style.\n" * 60
TASK = "Make the report list its names in order."
THOUGHT = "That part does not print the report. I should read on, and see where the totals go."
_EDIT = {"line": {"type": "integer"}, "text": {"type": "string"}}
_EDITS = {"type": "object", "properties": _EDIT, "required": list(_EDIT)}
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "edits": {"type": "array", "items": _EDITS}},
    "required": ["path", "edits"],
}
TOOLS = [
    {"name": name, "description": "Works on one file of the project. " * 12}
    for name in ("edit", *(f"tool_{letter}" for letter in "abcdefghijklmno"))
]


class Read(NamedTuple):
    """One call, and its result."""

    id: str
    arguments: Json
    result: str


def reads(count: int, characters: int) -> list[Read]:
    """Real code, and no two results alike."""
    source = inspect.getsource(argparse)
    starts = (n * characters % (len(source) - characters) for n in range(count))
    return [
        Read(f"call_{n}", {"path": f"src/part_{n}.py"}, f"Part {n} →\n{source[at:][:characters]}")
        for n, at in enumerate(starts)
    ]


def chat(history: Sequence[Read], strict: bool = False) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": TASK},
    ]
    for read in history:
        function = {"name": "tool_a", "arguments": json.dumps(read.arguments)}
        call = {"id": read.id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": read.id, "content": read.result},
        ]
    functions = [
        tool | {"parameters": SCHEMA} | ({"strict": True} if strict else {}) for tool in TOOLS
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": f} for f in functions]}


def responses(history: Sequence[Read]) -> Json:
    items: list[Json] = [{"role": "user", "content": TASK}]
    for read in history:
        call = {"call_id": read.id, "name": "tool_a", "arguments": json.dumps(read.arguments)}
        items += [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"type": "function_call"} | call,
            {"type": "function_call_output", "call_id": read.id, "output": read.result},
        ]
    tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
    return {"instructions": SYSTEM, "input": items, "tools": tools}


def messages(history: Sequence[Read]) -> Json:
    turns: list[Json] = [{"role": "user", "content": TASK}]
    for read in history:
        call = {"type": "tool_use", "id": read.id, "name": "tool_a", "input": read.arguments}
        result = {"type": "tool_result", "tool_use_id": read.id, "content": read.result}
        turns += [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}, call]},
            {"role": "user", "content": [result]},
        ]
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return {"system": SYSTEM, "messages": turns, "tools": tools, "thinking": {"type": "adaptive"}}


DIALECTS: dict[str, Callable[[Sequence[Read]], Json]] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
}
