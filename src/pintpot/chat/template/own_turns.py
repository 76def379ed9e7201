"""For formats that write their own turns: the history, and tools that their templates can show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pintpot.chat import schemas
from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.base import Turn
from pintpot.chat.messages import Message
from pintpot.chat.schemas import Schema

_MAX_SHOWN = 1000  # schemas in one tool, since references can loop or multiply


def as_turns(messages: Sequence[Message], thinking: bool, preserve: bool) -> Iterator[Turn]:
    """Only the reasoning that led to a call is shown. With `preserve`, earlier turns' is too."""
    newest = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=0)
    for place, message in enumerate(messages):
        listed = message.get("tool_calls", ())
        calls = [ToolCall(**call["function"], id=call["id"]) for call in listed]
        reasoning = None
        if calls and (preserve or place > newest):
            # Empty if thinking is off, as it was written. Otherwise the client has dropped it.
            reasoning = message.get("reasoning_content") or (None if thinking else "")
        tool = message.get("name", "unknown")
        yield Turn(message["role"], message["content"], reasoning, calls, tool)


def plain_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """These templates show no references or unions, and fail on a tool with no description."""
    function = schemas.mapping(tool["function"])
    root = schemas.mapping(function.get("parameters"))
    shown = _Plain(root).of(schemas.without_notes(root), ())
    notes = filter(None, [_description(function), shown.pop("description", "")])
    parameters: Schema = {"properties": {}, "required": [], **shown, "type": "object"}
    described = {"name": function["name"], "description": " ".join(notes)}
    return {"type": "function", "function": described | {"parameters": parameters}}


class _Plain:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._left = _MAX_SHOWN

    def of(self, schema: object, outer: tuple[int, ...]) -> dict[str, Any]:
        """`outer` identifies the objects around it. What has no keyword goes in the description."""
        self._left -= 1
        branches = schemas.branches(schema, self._root) if self._left > 0 else [{}]
        forms = [each for each in branches if schemas.types(each) != {"null"}] or branches
        kinds = frozenset().union(*map(schemas.types, branches))
        first, named = forms[0], sorted(kinds - {"null"} or kinds)
        notes = [_description(schemas.mapping(schema)) or _description(first)]
        plain: dict[str, Any] = {}
        if kinds != schemas.TYPES:
            plain["type"] = named[0]
            plain |= {"nullable": True} if "null" in kinds else {}
        if all(map(schemas.choices, forms)):
            values = [v for each in forms for v in schemas.choices(each) or () if v is not None]
            if named == ["string"]:
                plain["enum"] = values
            else:
                notes.append(f"One of: {_json(values)}")
        elif len(forms) > 1 or (len(named) > 1 and kinds != schemas.TYPES):
            notes.append(f"Any of: {_json(list(map(schemas.without_notes, forms)))}")
        else:
            plain |= self._inside(first, plain.get("type"), outer)
        if "default" in first and ("enum" not in plain or isinstance(first["default"], str)):
            plain["default"] = first["default"]
        if description := " ".join(filter(None, notes)):
            plain["description"] = description
        return {"properties": {}} | plain if plain.get("type") == "object" else plain

    def _inside(self, schema: Schema, kind: object, outer: tuple[int, ...]) -> dict[str, Any]:
        inner = schemas.mapping(schema.get("items" if kind == "array" else "properties"))
        if not inner or id(inner) in outer or len(outer) > schemas.MAX_DEPTH:
            return {}
        outer = (*outer, id(inner))
        if kind == "array":
            return {"items": self.of(inner, outer)}
        members = {key: self.of(each, outer) for key, each in inner.items()}
        return {"properties": members, "required": schemas.required(schema)}


def _description(schema: Schema) -> str:
    return text if isinstance(text := schema.get("description"), str) else ""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
