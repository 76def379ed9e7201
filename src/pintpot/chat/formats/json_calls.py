"""Reads calls that are JSON objects after a tag, alone or in a list, with or without a closing tag.

<tool_call>{"name": NAME, "arguments": {...}}</tool_call>
<tool_call>[{"arguments": {...}, "name": NAME}, ...]
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pintpot.chat.calls import CallPiece, new_call_id
from pintpot.chat.formats.format import Step
from pintpot.chat.markers import END, MarkerMatch, TextBuffer
from pintpot.chat.tools import MAX_NESTING, Tool, read_value, too_deep

CLOSE = "</tool_call>"

_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)+"), "arguments": \{')  # as the grammar has it
# Text that changes nothing, by the quotation mark that is open.
_PLAIN = {
    "": re.compile(r"""[^][{}"'<`~\udfff]+"""),
    '"': re.compile(r'[^"\\\n\udfff]+'),
    "'": re.compile(r"[^'\\\n\udfff]+"),
}


class JsonSyntax:
    continuers = (("{",), (", {",))
    closers = (("]",), (CLOSE,))

    def __init__(
        self,
        tags: tuple[str, ...],
        tools: Mapping[str, Tool],
        enforced: bool,
        id_suffix: Callable[[str], str] = lambda text: "",
    ) -> None:
        """`id_suffix` takes the start of a call's text."""
        self._id_suffix = id_suffix
        self.openers = tuple((f"{tag} {start}",) for tag in tags for start in ("{", "[ {"))
        self._enforced = enforced

    def counts(self, found: MarkerMatch) -> bool:
        return True

    def reader(
        self, found: MarkerMatch, index: int, breaks: tuple[str, ...] | None
    ) -> "_JsonReader":
        held = breaks is not None
        return _JsonReader(
            found.text[:-1], index, held, self._enforced and not held, self._id_suffix
        )


class _JsonReader:
    """Finds the object's end. Arguments that a grammar holds are JSON, and are sent as they come.

    Others may need mending, so they wait for that end, as do those that come before the name.
    """

    def __init__(
        self, opener: str, index: int, held: bool, streams: bool, id_suffix: Callable[[str], str]
    ) -> None:
        self._opener = opener  # what comes before the brace
        self._id_suffix = id_suffix
        self._index = index
        self._held = held
        self._streams = streams
        self._object: list[str] = []
        self._depth = 0
        self._quote = ""
        self._name = ""  # once the arguments are being sent
        # Places in `_object`: the arguments' two braces, and the first part that is not sent.
        self._start = self._end = self._sent = 0

    def read(self, buffer: TextBuffer) -> Step:
        first = len(self._object)
        opener = "" if first else buffer.take(len(self._opener))
        ended = self._scan(buffer)
        text = opener + "".join(self._object[first:])
        if not ended:
            return Step(text, self._unsent())
        if self._name:
            return self._finish_stream(text)
        if not (call := self._whole()):
            return Step(text, state="broken")
        return Step(text, (CallPiece(self._index, self._id, *call, True, True),), "wrapped")

    @cached_property
    def _id(self) -> str:
        return new_call_id() + self._id_suffix(self._opener + "".join(self._object))

    def _scan(self, buffer: TextBuffer) -> bool:
        """True at the object's end, or at something that no object has."""
        while True:
            self._object.append(buffer.take_run(_PLAIN[self._quote]))
            sign = buffer.peek(1)
            if sign == "\n" and self._held:  # inside a string, which may never be closed
                return True
            if not sign or (sign == "\\" and len(buffer) < 2):
                return False
            if sign == END or buffer.peek(2) == f"\\{END}" or (sign in "<`~" and not self._quote):
                return True
            self._object.append(buffer.take(2 if sign == "\\" else 1))
            if self._quote:
                self._quote = "" if sign == self._quote else self._quote
            elif sign in "\"'":
                self._quote = sign
            else:
                self._depth += 1 if sign in "[{" else -1
                if self._depth == 0:
                    return True
                if self._streams and self._depth == 2:
                    self._begin_stream()
                elif self._name and self._depth == 1:
                    self._end = self._end or len(self._object) - 1

    def _begin_stream(self) -> None:
        self._streams = False
        if head := _HEAD.fullmatch("".join(self._object)):
            with suppress(ValueError):
                self._name = json.loads(head[1])
                self._start = self._sent = len(self._object) - 1

    def _unsent(self, last: bool = False) -> tuple[CallPiece, ...]:
        """The arguments' closing brace waits for the call's, so that half a call stays open."""
        if not self._name:
            return ()
        end = self._end + last if self._end else len(self._object)
        text, first = "".join(self._object[self._sent : end]), self._sent == self._start
        self._sent = end
        return (CallPiece(self._index, self._id, self._name, text, first, last),) * bool(text)

    def _finish_stream(self, text: str) -> Step:
        if self._depth == 0 and _is_sound("".join(self._object[self._start : self._end + 1])):
            return Step(text, self._unsent(last=True), "wrapped")
        return Step(text, state="broken")  # only if the grammar gave up

    def _whole(self) -> tuple[str, str] | None:
        """Its name, and its arguments as JSON. Models often leave out the last brace."""
        with suppress(ValueError):
            call = read_value("".join(self._object) + "}" * (self._depth == 1))
            call = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
                text = json.dumps(_arguments(call), ensure_ascii=False, allow_nan=False)
                if _is_sound(text):
                    return name, text.encode(errors="backslashreplace").decode()
        return None


def _arguments(call: dict[str, Any]) -> object:
    """None if they are there under a name that no model is known to use."""
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    return read_value(arguments) if isinstance(arguments, str) else arguments


def _is_sound(arguments: str) -> bool:
    with suppress(ValueError, RecursionError):
        value = json.loads(arguments)
        return isinstance(value, dict) and not too_deep(value, MAX_NESTING // 2)
    return False
