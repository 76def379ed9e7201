"""Splits the model's text into reasoning, content and tool calls, as it arrives.

A call looks like XML but is not: nothing is escaped, and a tag counts only where the call's
structure goes on after it. The model may also leave out the wrapper or a closing tag.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from pintpot.chat.calls import CallPiece, CallWriter
from pintpot.chat.markers import END, Patterns
from pintpot.chat.tools import Tool

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_CALL_CLOSE = "</tool_call>"
# Inside a value in the reasoning, these show that the call was a draft and was left unfinished.
_ABANDONED = (f"\n{THINK_CLOSE}", f"{THINK_CLOSE}\n\n", "\n<tool_call>\n<function=")


class Delta(NamedTuple):
    """In the order of the output."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[CallPiece, ...] = ()


# A `bare` name must be an offered tool's. An `awaited` key must be declared, and not yet given.
@cache
def _in_text(thinking: bool, tools: bool, brackets: bool) -> Patterns:
    heads = ("<tool_call>~<function={name}>~", "^<function={bare}>~")
    tails = ("<parameter={key}>", "</function>", _CALL_CLOSE)
    calls = [_CALL_CLOSE, *(head + tail for head in heads for tail in tails)]
    return Patterns(*[THINK_CLOSE] * thinking, *calls * tools, brackets=brackets)


@cache
def _in_value(thinking: bool, inline: bool, brackets: bool) -> Patterns:
    """`inline` is a value that began on its tag's line, and so may end on it."""
    after_close = ("<parameter={key}>", "</function>", _CALL_CLOSE, END)
    last = (f"</function>~{_CALL_CLOSE}", f"</function>~{END}")
    ends = [f"\n</parameter>~{tail}" for tail in after_close]
    ends += [f"</parameter>~{tail}" for tail in after_close if inline]
    ends += [f"{close}\n{tail}" for close in ("", "</parameter>") for tail in last]
    ends += ["\n<parameter={awaited}>", "</parameter>\n<parameter={awaited}>"]
    return Patterns(*ends, *_ABANDONED * thinking, brackets=brackets)


def _has_brackets(name: object) -> bool:
    """Such a name counts only if the request has it, or a line of tags would pass for one."""
    return isinstance(name, str) and ("<" in name or ">" in name)


class Parser:
    """Calls in the reasoning are held back: they are real only if nothing else follows them."""

    def __init__(self, thinking: bool, tools: Mapping[str, Tool], drafts_only: bool) -> None:
        """With `drafts_only`, a call in the reasoning is never real."""
        self.thinking = thinking
        self.answered = False  # whether anything but white space has followed the reasoning
        self._tools = tools
        names = (name for tool in tools.values() for name in tool.names)
        self._bracketed = set(filter(_has_brackets, names))
        self._drafts_only = drafts_only
        self._out: list[Delta] = []
        self._buffer = "\n"
        self._at = 1  # the first character not yet read; a marker may look at the one before
        self._withheld: list[str] = []  # white space, and in the reasoning the text of calls
        self._after_call = False  # with only white space since
        self._after_reasoning = False  # with only line breaks since
        self._count = 0
        self._call: CallWriter | None = None
        self._inline: bool | None = None  # None until the value's first character
        self._skip = 0  # the line break that opens a value
        self._held: list[CallPiece] = []
        self._held_text = ""  # of `_held`, once the reasoning has closed

    @property
    def holds_calls(self) -> bool:
        """Whether the reasoning ends, so far, in a complete call."""
        return bool(self._held) and self._held[-1].last

    def feed(self, text: str, final: bool = False, ended: bool = False) -> list[Delta]:
        """`final` gives up what was held back. `ended` adds that the model chose to stop here."""
        self._buffer, self._at = self._buffer[self._at - 1 :] + text + END * ended, 1
        while self._read_value(self._call, final) if self._call else self._read_text(final):
            pass
        if final:
            self._finish(ended)
        out, self._out = self._out, []
        return out

    def _read_text(self, final: bool) -> bool:
        if not (self.thinking or self._tools):
            self._text(self._take(len(self._buffer) - self._at))
            return False
        patterns = _in_text(self.thinking, bool(self._tools), bool(self._bracketed))
        before, match = self._next(patterns, final)
        self._text(before)
        if not match:
            return False
        marker = self._take(len(match[0]))
        if marker == THINK_CLOSE:
            self._close_reasoning()
        elif marker != _CALL_CLOSE:
            self._open_call(match)
        elif self._after_call and self.thinking:
            self._withheld.append(marker)
        elif self._after_call:
            self._withheld = []
        else:
            self._text(marker)
        return True

    def _read_value(self, call: CallWriter, final: bool) -> bool:
        if self._inline is None:
            if self._at == len(self._buffer):
                return False
            self._inline = self._buffer[self._at] != "\n"
            self._skip = int(not self._inline)
        patterns = _in_value(self.thinking, self._inline, bool(self._bracketed))
        text, match = self._next(patterns, final)
        if text:
            call.write(text[self._skip :])
            self._skip = 0
            if self.thinking:
                self._withheld.append(text)
        if not match:
            self._send(call.take())
        elif match[0] in _ABANDONED:
            self._call = None
            self._demote_calls()
        else:
            self._take(len(match[0]))
            self._go_on(call, match)
        return bool(match)

    def _next(self, patterns: Patterns, final: bool) -> tuple[str, re.Match[str] | None]:
        """Takes the plain text, and leaves the marker after it."""
        at, match = patterns.search(self._buffer, self._at, final, self._counts)
        return self._take(at - self._at), match

    def _counts(self, match: re.Match[str]) -> bool:
        names = match.groupdict()
        if not self._bracketed.issuperset(filter(_has_brackets, names.values())):
            return False
        if "awaited" in names:
            return self._call is not None and self._call.awaits(names["awaited"])
        return "bare" not in names or names["bare"] in self._tools

    def _take(self, count: int) -> str:
        self._at += count
        return self._buffer[self._at - count : self._at].removesuffix(END)

    def _text(self, text: str) -> None:
        if self._after_reasoning:
            text = text.lstrip("\n")
            self._after_reasoning = not text
        blank = not text.strip()
        if blank and (self._after_call or not text):
            self._withheld.append(text)
            return
        if self._held:
            self._demote_calls()
        self._after_call = False
        self.answered |= not (self.thinking or blank)
        # Line breaks before a call or the reasoning's end belong to the format.
        shown = text.rstrip("\n") if self.thinking or self._tools else text
        if shown:
            whole = "".join(self._withheld) + shown
            self._out.append(Delta(whole) if self.thinking else Delta("", whole))
            self._withheld = []
        self._withheld.append(text[len(shown) :])

    def _close_reasoning(self) -> None:
        self._held_text = "".join(self._withheld) if self._held else ""
        self._withheld = []
        self._buffer, self._at = "\n" + self._buffer[self._at :], 1
        self.thinking, self._after_reasoning = False, True

    def _open_call(self, match: re.Match[str]) -> None:
        if not self.thinking:
            if self._held:
                self._demote_calls()
            self._withheld, self.answered = [], True
        name = match[1]
        self._call = CallWriter(self._tools.get(name) or Tool(name), self._count)
        self._count += 1
        self._after_call = self._after_reasoning = False
        self._go_on(self._call, match)

    def _go_on(self, call: CallWriter, match: re.Match[str]) -> None:
        """After a marker that opens the next parameter, or else ends the call."""
        if self.thinking:
            self._withheld.append(match[0].removesuffix(END))
        names = match.groupdict()
        if key := names.get("key") or names.get("awaited"):
            call.begin(key)
            self._inline = None
        else:
            self._call, self._after_call = None, True
        self._send(call.take(last=not key))

    def _send(self, pieces: tuple[CallPiece, ...]) -> None:
        if self.thinking:
            self._held += pieces
        elif pieces:
            self._out.append(Delta(calls=pieces))

    def _demote_calls(self) -> None:
        """The held calls were drafts, and their text is reasoning after all."""
        text = "".join(self._withheld) if self.thinking else self._held_text
        shown = text.rstrip("\n")
        self._out.append(Delta(shown))
        if self.thinking:
            self._withheld = [text[len(shown) :]]
        self._held, self._count = [], 0

    def _finish(self, ended: bool) -> None:
        if self.holds_calls and ended and not self._drafts_only:
            self._out.append(Delta(calls=tuple(self._held)))
        elif self._held:
            self._demote_calls()
        elif not (self.thinking or self._after_call):
            self._out.append(Delta("", "".join(self._withheld)))
        self._held, self._withheld = [], []
