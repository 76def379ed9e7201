"""Gemma 4's arguments, to JSON as they arrive and back again.

The model may also quote as JSON or Python does, leave its last string or its brackets unclosed,
and close the call twice.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Literal

from pintpot.chat.calls import CallPiece, new_call_id
from pintpot.chat.formats.base import ReadResult
from pintpot.chat.matching import END, Capture, TagMatch, TagMatcher, TextBuffer
from pintpot.chat.surrogates import encodable
from pintpot.chat.tools import MAX_NESTING, Tool, read_value

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
UNCLOSED = "}" + CLOSE  # inside a string, this ends the call
BARE_KEY = r"""[^\s"':,{}\[\]<][^\n:,{}\[\]<]{0,255}"""

_SKIPPED = re.compile(r"[\s,:]+")
_KEY = re.compile(r"[^\n:,{}\[\]<\udfff]*")
_WORD = re.compile(r"[^,{}\[\]<\udfff]*")
_QUOTED = re.compile(r"""(["'])(?:(?!\1)[^\\\udfff]|\\[^\udfff])*+(\1|\\?\Z)?""")
_LONGEST_WORD = 1 << 12
_matcher = lru_cache(TagMatcher)

_State = Literal["open", "wrapped", "closed", "broken"]


def write_key(key: str) -> str:
    is_bare = re.fullmatch(BARE_KEY, key) and key == key.strip()
    return key if is_bare else f"{QUOTE}{key}{QUOTE}"


def write_value(value: object) -> str:
    """Keys keep their order. The model's template sorts them, which would miss the cache."""
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, Mapping):
        members = (f"{write_key(str(key))}:{write_value(each)}" for key, each in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(write_value, value)) + "]"
    return json.dumps(value)


class GemmaSyntax:
    openers = ((f"{OPEN} call:", Capture("name", r"[^{<\n\udfff]{1,256}"), "{"),)
    continuers = ()
    closers = tuple(
        (f"{brace}{CLOSE}{again}",) for again in (f" {CLOSE}", "") for brace in ("} ", "")
    )

    def __init__(self, tools: Mapping[str, Tool], enforced: bool) -> None:
        """Its values say their own types, so it needs no schema."""

    def accepts(self, found: TagMatch) -> bool:
        return True

    def reader(self, found: TagMatch, index: int, breaks: tuple[str, ...] | None) -> "_Reader":
        return _Reader(found, index, breaks or ())


class _Reader:
    def __init__(self, head: TagMatch, index: int, breaks: tuple[str, ...]) -> None:
        self._head = head.text
        self._call = index, new_call_id(), head.captures["name"].strip()
        self._breaks = breaks
        ends = [(each,) for each in (QUOTE, END, *breaks)]
        self._tags = _matcher((CLOSE,), *ends)
        self._string_ends = _matcher((UNCLOSED,), *ends)
        self._closers = ["}"]  # of the objects and arrays that are open
        self._is_empty = True  # the innermost of those
        self._has_key = False  # that waits for its value
        self._in_string = False
        self._first = True
        self._json = ["{"]  # not yet sent
        self._taken: list[str] = []

    def read(self, buffer: TextBuffer) -> ReadResult:
        self._taken, self._head = [buffer.take(len(self._head))], ""
        state: _State | None = None
        while not state:
            state = self._read_string(buffer) if self._in_string else self._read_lexeme(buffer)
        arguments, self._json = "".join(self._json), []
        piece = CallPiece(*self._call, arguments, self._first, state in ("wrapped", "closed"))
        self._first = False
        return ReadResult("".join(self._taken), (piece,) * bool(arguments), state)

    def _take(self, buffer: TextBuffer, count: int) -> None:
        self._taken.append(buffer.take(count))

    def _read_string(self, buffer: TextBuffer) -> _State | None:
        text, found = buffer.take_until(self._string_ends, lambda _: True)
        self._taken.append(text)
        self._json.append(json.dumps(text, ensure_ascii=False)[1:-1])
        if not found:
            return "open"
        if found.text not in (QUOTE, UNCLOSED):
            return "broken"
        self._take(buffer, len(found.text))
        self._json.append('"')
        self._in_string = False
        self._end_item()
        return None if found.text == QUOTE else self._close_all()

    def _read_lexeme(self, buffer: TextBuffer) -> _State | None:
        """None if there may be more to read."""
        self._taken.append(buffer.take_run(_SKIPPED))
        if (tag := buffer.starts_with(self._tags)) is None or not buffer:
            return "open"
        char = buffer.peek(1)
        if tag and tag.text == QUOTE:
            self._take(buffer, len(QUOTE))
            self._begin_item('"')
            self._in_string = True
        elif tag and tag.text == CLOSE:
            self._take(buffer, len(CLOSE))
            return self._close_all()
        elif tag or char == "<" or (char in "{[" and self._wants_key):
            return "broken"
        elif char in "{[":
            self._take(buffer, 1)
            self._begin_item(char)
            self._closers.append("}" if char == "{" else "]")
            self._is_empty, self._has_key = True, False
            return "broken" if len(self._closers) > MAX_NESTING // 2 else None
        elif char in "}]":
            self._take(buffer, 1)
            self._close()
            return None if self._closers else "wrapped"
        else:
            return self._read_word(buffer)
        return None

    def _read_word(self, buffer: TextBuffer) -> _State | None:
        """A key, a number or the like, or a string in other quotes. It waits for the end."""
        rest = buffer.peek(len(buffer))
        if quoted := _QUOTED.match(rest):
            word, is_whole = quoted[0], quoted[2] == quoted[1]
        else:
            match = (_KEY if self._wants_key else _WORD).match(rest)
            word = match[0] if match else ""
            is_whole = len(word) < len(rest)
        if any(each in word for each in self._breaks) or (len(word) > _LONGEST_WORD and not quoted):
            return "broken"
        if not is_whole:
            return "open" if len(word) == len(rest) else "broken"
        if self._wants_key and not quoted and rest[len(word)] != ":":
            return "broken"
        self._take(buffer, len(word))
        self._begin_item(_as_json(word.strip(), bool(quoted), self._wants_key))
        self._end_item()
        return None

    @property
    def _wants_key(self) -> bool:
        return self._closers[-1] == "}" and not self._has_key

    def _begin_item(self, text: str) -> None:
        self._json.append((": " if self._has_key else "" if self._is_empty else ", ") + text)

    def _end_item(self) -> None:
        self._is_empty, self._has_key = False, self._wants_key

    def _close(self) -> None:
        self._json.append(": null" * self._has_key + self._closers.pop())
        self._is_empty = self._has_key = False

    def _close_all(self) -> _State:
        while self._closers:
            self._close()
        return "closed"


def _as_json(word: str, quoted: bool, is_key: bool) -> str:
    """A word that is no other value is a string."""
    text = word[1:-1] if quoted else word
    if quoted or not is_key:
        with suppress(ValueError):
            value = read_value(f"[{word}]")[0]
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return encodable(written, "backslashreplace")
    return json.dumps(text, ensure_ascii=False)
