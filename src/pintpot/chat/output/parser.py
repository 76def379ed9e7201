"""Splits the model's text into reasoning, content and tool calls, as it arrives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from pintpot.chat.calls import CallPiece
from pintpot.chat.formats import QWEN, ChatFormat
from pintpot.chat.formats.base import CallReader, CallSyntax
from pintpot.chat.matching import (
    END,
    MAX_SPACE,
    Capture,
    StopScanner,
    TagMatch,
    TagMatcher,
    TagPattern,
    TextBuffer,
)
from pintpot.chat.output.line_limits import LineLimits
from pintpot.chat.output.markdown import MarkdownTracker
from pintpot.chat.tools import Tool

_BLANK = re.compile(r"\s+")
_STRAY_CLOSER: TagPattern = "</", Capture("closer", r"[\w:/-]{1,32}"), ">"
_matcher = lru_cache(TagMatcher)


@dataclass(frozen=True)
class ParserConfig:
    """How to parse one request's output."""

    thinking: bool = False  # it starts inside the reasoning
    tools: Mapping[str, Tool] = field(default_factory=dict)  # with none, nothing is a call
    format: ChatFormat = QWEN
    may_think: bool = False  # it may start with the tag that opens the reasoning
    in_text: bool = False  # the prompt has the header of its text, in a format that has one
    one_call: bool = False  # it ends with its first call
    enforced: bool = False  # a grammar constrains the calls in its answer
    binding: bool = False  # and calls that the grammar did not constrain are only text
    line_limits: LineLimits | None = None


class Delta(NamedTuple):
    """New output. Its fields are in the order that the model wrote them."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[CallPiece, ...] = ()


class Parser:
    """A call in the reasoning may be tentative, and one in quoted text an example. Both are held
    back, and count only if nothing else follows them."""

    def __init__(self, config: ParserConfig, stop: Sequence[str] = ()) -> None:
        self.thinking = config.thinking
        self.answered = False  # whether anything but white space has followed the reasoning
        self.stop = StopScanner(stop)  # it sees only what follows the reasoning
        self._format, self._binding = config.format, config.binding
        factories = config.format.syntaxes[: 1 if config.binding else None] if config.tools else ()
        syntaxes = [make(config.tools, config.enforced) for make in factories]
        self._syntax_of = {pattern: syntax for syntax in syntaxes for pattern in syntax.openers}
        self._openers = _matcher(*self._syntax_of)
        self._in_reasoning = _matcher((self._format.think_close,), *self._syntax_of)
        self._start = "" if config.may_think and not config.thinking else None  # while in doubt
        self._headers = config.format.headers and config.format.headers(config.in_text)
        self._padding = "\n" * config.format.is_padded
        self._out: list[Delta] = []
        self._buffer = TextBuffer()
        self._markdown = MarkdownTracker(self._format.think_open)
        self._after_tag = False  # that opens or closes the reasoning, with only line breaks since
        self._withheld: list[str] = []  # white space, and the text of calls that are not yet sent
        self._call: CallReader | None = None
        self._syntax: CallSyntax | None = None  # of the last call, until text follows it
        self._wrapped = False  # whether that call's wrapper is still open
        self._holding = False  # whether that call is held back
        self._sent = False  # whether any of it has gone out
        self._count = 0  # calls that have gone out
        self._held: list[CallPiece] = []
        self._held_reasoning: str | None = None  # their text, once the reasoning has closed

    @property
    def undecided(self) -> bool:
        """Whether the reasoning may yet be opened."""
        return self._start is not None

    @property
    def holds_calls(self) -> bool:
        """Whether the output ends, so far, in a complete call that is held back."""
        return bool(self._held) and self._held[-1].last and not self._call

    def feed(self, text: str, final: bool = False, ended: bool = False) -> list[Delta]:
        """`final` gives up what was held back. `ended` adds that the model chose to stop here."""
        self._append(text if self._start is None else self._detect_think_tag(text, final))
        self._read()
        if final:
            ended &= not self.stop.found
            if not (ended or self.thinking or self._call):
                self._drop_start_of_call()
            self._append("", True, ended)
            self._read()
            self._finish(ended)
        out, self._out = self._out, []
        return out

    def _read(self) -> None:
        while self._read_call(self._call) if self._call else self._read_text():
            pass

    def _drop_start_of_call(self) -> None:
        """The output was cut short, so drop unread text that may be the start of a call."""
        rest = self._buffer.peek(len(self._buffer))
        if (self._binding or rest.startswith(self._format.call_tags)) and not self._markdown.place:
            self._buffer.take(len(rest))

    def _detect_think_tag(self, text: str, final: bool) -> str:
        text, tag = f"{self._start}{text}", self._format.think_open
        rest = text.lstrip()
        self._start = None
        if len(text) - len(rest) > MAX_SPACE:
            return text
        if rest.startswith(tag):
            self.thinking = self._after_tag = True
            return rest.removeprefix(tag)
        if final or not tag.startswith(rest):
            return text
        self._start = text
        return ""

    def _append(self, text: str, final: bool = False, ended: bool = False) -> None:
        if self._after_tag:
            text = text.lstrip(self._padding)
            self._after_tag = not text
        if not self.thinking:
            text = self.stop.feed(self._headers.feed(text, final) if self._headers else text, final)
        self._buffer.add(text + END * (ended and not self.stop.found), final)

    def _read_text(self) -> bool:
        """False once it needs more."""
        buffer = self._buffer
        if not (self.thinking or self._syntax_of):
            self._text(buffer.take(len(buffer)))
            return False
        if self._syntax and (goes_on := self._read_after_call(self._syntax)) is not False:
            return bool(goes_on)
        matcher = self._in_reasoning if self.thinking else self._openers
        before, found = buffer.take_until(matcher, self._accepts)
        self._text(before)
        if not found:
            return False
        if syntax := self._syntax_of.get(found.pattern):
            self._open_call(syntax, found)
        elif (closes := self._closes_reasoning(found.text)) is None:
            return False
        elif closes:
            buffer.take(len(found.text))
            self._close_reasoning()
        else:
            self._text(buffer.take(len(found.text)))
        return True

    def _accepts(self, found: TagMatch) -> bool:
        syntax = self._syntax_of.get(found.pattern)
        return syntax is None or syntax.accepts(found)

    def _read_after_call(self, syntax: CallSyntax) -> bool | None:
        """Reads closing tags, even wrong ones, or a list's next call. None if it needs more."""
        self._text(self._buffer.take_run(_BLANK))
        inside = (*syntax.continuers, *syntax.closers) if self._wrapped else ()
        found = self._buffer.starts_with(_matcher(*inside, _STRAY_CLOSER))
        if found is None:
            return None
        if not found or found.text == self._format.think_close:
            return False
        if found.pattern in syntax.continuers:
            self._open_call(syntax, found)
            return True
        self._wrapped &= found.pattern not in syntax.closers
        closer = self._buffer.take(len(found.text))
        self._withheld = [*self._withheld, closer] if self._holding else []
        return True

    def _closes_reasoning(self, tag: str) -> bool | None:
        """A quoted tag counts only if it is laid out as the real one is. None if it needs more."""
        place, markdown = self._markdown.place, self._markdown
        if place not in ("span", "fence") or self._syntax or not self._padding:
            return True
        if place == "fence" and (markdown.saw_tag or not markdown.at_line_start):
            markdown.saw_tag = False
            return False
        wanted = "\n\n" if place == "fence" else "\n"
        after = self._buffer.peek(len(tag) + len(wanted)).removeprefix(tag)
        if not wanted.startswith(after.removesuffix(END)):
            return False
        return True if after == wanted or self._buffer.final else None

    def _close_reasoning(self) -> None:
        self._held_reasoning = "".join(self._withheld) if self._held else None
        self._withheld, self._wrapped = [], False
        self.thinking, self._after_tag = False, True
        old, self._buffer = self._buffer, TextBuffer()
        self._markdown = MarkdownTracker(self._format.think_open)
        ended = old.peek(len(old)).endswith(END)
        self._append(old.take(len(old)), old.final, ended)

    def _text(self, text: str) -> None:
        if not text:
            return
        if self.thinking or self._syntax_of:
            self._markdown.add(text)
        blank = not text.strip()
        if blank and (self._syntax or self._held):
            self._withheld.append(text)
            return
        if self._held:
            self._demote_calls()
        self._syntax = None
        self._emit(text)

    def _emit(self, text: str) -> None:
        self.answered |= not (self.thinking or text.isspace() or not text)
        # Line breaks before a call or the reasoning's end belong to the format.
        shown = text.rstrip(self._padding) if self.thinking or self._syntax_of else text
        if shown:
            whole = "".join(self._withheld) + shown
            self._out.append(Delta(whole) if self.thinking else Delta("", whole))
            self._withheld = []
        self._withheld.append(text[len(shown) :])

    def _open_call(self, syntax: CallSyntax, found: TagMatch) -> None:
        if self._held_reasoning is not None:
            self._demote_calls()
        breaks: tuple[str, ...] | None = None
        if self.thinking:
            close = self._format.think_close
            breaks = (f"\n{close}", f"{close}\n\n") if self._padding else (close,)
        elif self._held or self._markdown.place:
            breaks = (f"\n{fence[:3]}",) if (fence := self._markdown.fence) else ()
        self._holding, self._sent, self._syntax = breaks is not None, False, syntax
        self.answered |= not self.thinking
        index = self._held[-1].index + 1 if self._held else self._count
        self._call = syntax.reader(found, index, breaks)

    def _read_call(self, call: CallReader) -> bool:
        text, pieces, state = call.read(self._buffer)
        self._withheld.append(text)
        if self._holding:
            self._held += pieces
        elif pieces or self._sent:
            self._count += not self._sent
            self._withheld, self._sent = [], True
            self._out.append(Delta(calls=pieces))
        if state == "open":
            return False
        self._call, self._wrapped = None, state == "wrapped"
        if state == "broken":
            self._demote_calls()
        return True

    def _demote_calls(self) -> None:
        """The held calls were no calls after all, so emit them as text."""
        self._held, self._syntax = [], None
        if self._held_reasoning is not None:
            self._out.append(Delta(self._held_reasoning.rstrip("\n")))
            self._held_reasoning = None
        else:
            text, self._withheld = "".join(self._withheld), []
            self._emit(text)

    def _finish(self, ended: bool) -> None:
        in_reasoning = self.thinking or self._held_reasoning is not None
        if self.holds_calls and ended and not (in_reasoning and self._binding):
            self._out.append(Delta(calls=tuple(self._held)))
        elif self._held or (self._call and self._holding):
            self._demote_calls()
        elif not (self.thinking or self._syntax):
            self._out.append(Delta("", "".join(self._withheld)))
        self._held, self._withheld = [], []
