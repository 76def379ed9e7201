"""Tool calls, whole and in the pieces that a stream carries."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from pintpot.chat.tools import Parameter, Tool


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class CallPiece:
    """Part of one call. Nothing else comes between a call's first piece and its last."""

    index: int  # from 0, in one answer
    id: str
    name: str
    arguments: str  # joined, these are one JSON object
    first: bool
    last: bool  # never comes for a call that was cut short, whose JSON stays open


def join_calls(pieces: Iterable[CallPiece]) -> list[CallPiece]:
    """One piece for each call."""
    calls = (list(group) for _, group in groupby(pieces, key=lambda piece: piece.index))
    return [
        replace(call[0], arguments="".join(piece.arguments for piece in call), last=call[-1].last)
        for call in calls
    ]


def whole_calls(pieces: Iterable[CallPiece]) -> list[ToolCall]:
    """The calls that are complete."""
    complete = (call for call in join_calls(pieces) if call.last)
    return [ToolCall(call.name, json.loads(call.arguments), call.id) for call in complete]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class CallWriter:
    """Turns one call's parameters into JSON as they arrive."""

    def __init__(self, tool: Tool, index: int) -> None:
        self._tool = tool
        self._index = index
        self._id = new_call_id()
        self._first = True
        self._unsent = "{"
        self._keys: set[str] = set()
        self._parameter: Parameter | None = None
        self._value: list[str] | None = None  # None once it is known to be a string
        self._length = 0

    def lacks(self, key: str) -> bool:
        return key not in self._keys

    def awaits(self, key: str) -> bool:
        return self.lacks(key) and self._tool.declares(key)

    def begin(self, key: str) -> None:
        self._end_value()
        self._unsent += f"{', ' if self._keys else ''}{_quote(key)}: "
        self._keys.add(key)
        self._parameter, self._value, self._length = self._tool.parameter(key), [], 0

    def write(self, text: str) -> None:
        if self._value is None:
            self._unsent += _quote(text)[1:-1]
            return
        self._value.append(text)
        self._length += len(text)
        if self._parameter and self._parameter.is_string(self._length):
            self._unsent += _quote("".join(self._value))[:-1]
            self._value = None

    def take(self, last: bool = False) -> tuple[CallPiece, ...]:
        """The JSON written since the last call, if there is any."""
        if last:
            self._end_value()
            self._unsent += "}"
        if not self._unsent:
            return ()
        piece = CallPiece(self._index, self._id, self._tool.name, self._unsent, self._first, last)
        self._first, self._unsent = False, ""
        return (piece,)

    def _end_value(self) -> None:
        if self._parameter is None:
            return
        if self._value is None:
            self._unsent += '"'
        else:
            self._unsent += self._parameter.to_json("".join(self._value))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
