"""Tool calls, whole and in the pieces that a stream carries."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any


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
