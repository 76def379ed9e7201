"""Qwen3.6's calls, which look like XML but are not.

Nothing is escaped, and a tag counts only where the call's structure goes on after it. The model
may also leave out the wrapper, and leave out or misspell a closing tag.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from pintpot.chat.calls import CallWriter, ToolCall
from pintpot.chat.formats.format import ChatFormat, Step
from pintpot.chat.formats.json_calls import JsonSyntax
from pintpot.chat.markers import END, Gap, Marker, MarkerMatch, Markers, TextBuffer
from pintpot.chat.tools import Tool

if TYPE_CHECKING:
    from pintpot.chat.grammar.precheck import Trials
    from pintpot.chat.grammar.rules import CallGrammar

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NAME = r"(?:(?!</|<parameter=|<function=)[^\n\udfff]){1,256}"
_KEY = r"[^<>\n\udfff]{1,256}"
_KEY_TO_LINE_END = r"[^\n\udfff]{1,256}(?=>\n|\Z)"
_ANY_CLOSER: Marker = "</", Gap("closer", r"[\w:-]{1,32}"), ">"
_MISSPELT: Marker = "\n</parameter", Gap("slip", r"[^<>\n\udfff]{1,64}"), "> "


def _keys(gap: str, brackets: bool) -> list[Marker]:
    """With `brackets`, a key whose tag ends its line is first tried with any `<` and `>`."""
    return [("<parameter=", Gap(gap, each), ">") for each in [_KEY_TO_LINE_END] * brackets + [_KEY]]


@lru_cache
def _openers(brackets: bool) -> tuple[Marker, ...]:
    heads: list[Marker] = [
        (f"{_OPEN} <function=", Gap("name", _NAME), "> "),
        ("^<function=", Gap("offered", _NAME), "> "),
    ]
    tails = [*_keys("key", brackets), ("</function>",), (_CLOSE,), (*_ANY_CLOSER, f" {_CLOSE}")]
    return tuple(head + tail for head in heads for tail in tails)


@lru_cache
def _value_ends(breaks: tuple[str, ...], inline: bool, brackets: bool) -> Markers:
    """`inline` is a value that began on its tag's line, and so may end on it."""
    usual: list[Marker] = [*_keys("key", brackets), ("</function>",), (_CLOSE,), (END,)]
    after_close = usual + [(*_ANY_CLOSER, f" {last}") for last in (_CLOSE, END)]
    ends: list[Marker] = [("\n</parameter> ", *tail) for tail in after_close]
    ends += [(*_MISSPELT, *tail) for tail in usual]
    ends += [("</parameter> ", *tail) for tail in after_close if inline]
    for close in ("", "</parameter>"):
        ends += [(f"{close}\n</function> {last}",) for last in (_CLOSE, END)]
        ends += [(f"{close}\n", *key) for key in _keys("awaited", brackets)]
    # A key that the schema lacks counts too, unless the value's own closing tag comes next.
    ends += [("</parameter>\n", *key, "\n</parameter>") for key in _keys("data", False)]
    ends += [("</parameter>\n", *key) for key in _keys("new", False)]
    return Markers(*ends, *((text,) for text in breaks))


class XmlSyntax:
    continuers = ()
    closers = ((_CLOSE,),)

    def __init__(self, tools: Mapping[str, Tool], enforced: bool) -> None:
        self.tools = tools
        # Such a key counts only if the request has it, or a line of tags would pass for one.
        self.bracketed = {key for tool in tools.values() for key in tool.keys if _has_brackets(key)}
        self.openers = _openers(bool(self.bracketed))

    def counts(self, found: MarkerMatch) -> bool:
        key = found.gaps.get("key") or found.gaps.get("awaited") or ""
        if _has_brackets(key) and key not in self.bracketed:
            return False
        return "offered" not in found.gaps or found.gaps["offered"] in self.tools

    def reader(
        self, found: MarkerMatch, index: int, breaks: tuple[str, ...] | None
    ) -> "_XmlReader":
        breaks = () if breaks is None else (*breaks, f"\n{_OPEN}\n<function=")
        return _XmlReader(self, found, index, breaks)


class _XmlReader:
    def __init__(
        self, syntax: XmlSyntax, head: MarkerMatch, index: int, breaks: tuple[str, ...]
    ) -> None:
        name = head.gaps.get("name") or head.gaps["offered"]
        self._call = CallWriter(syntax.tools.get(name) or Tool(name), index)
        self._syntax = syntax
        self._breaks = breaks
        self._found: MarkerMatch | None = head
        self._inline: bool | None = None  # None until the value's first character
        self._skip = 0  # the line break that opens a value

    def read(self, buffer: TextBuffer) -> Step:
        taken: list[str] = []
        while found := self._found or self._read_value(buffer, taken):
            self._found = None
            if found.marker[0] in self._breaks:
                return Step("".join(taken), state="broken")
            if "data" in found.gaps:
                taken.append(buffer.take(found.text.rindex("\n")))
                self._write(taken[-1])
                continue
            taken.append(buffer.take(len(found.text)))
            if not (key := next(filter(None, map(found.gaps.get, ("key", "awaited", "new"))), "")):
                closed = found.text.endswith((_CLOSE, END))
                return Step(
                    "".join(taken), self._call.take(True), "closed" if closed else "wrapped"
                )
            self._call.begin(key)
            self._inline = None
        return Step("".join(taken), self._call.take())

    def _read_value(self, buffer: TextBuffer, taken: list[str]) -> MarkerMatch | None:
        if self._inline is None:
            if not buffer:
                return None
            self._inline = buffer.peek(1) != "\n"
            self._skip = int(not self._inline)
        ends = _value_ends(self._breaks, self._inline, bool(self._syntax.bracketed))
        text, found = buffer.take_until(ends, self._counts)
        self._write(text)
        taken.append(text)
        return found

    def _write(self, text: str) -> None:
        if text:
            self._call.write(text[self._skip :])
            self._skip = 0

    def _counts(self, found: MarkerMatch) -> bool:
        if "awaited" in found.gaps and not self._call.awaits(found.gaps["awaited"]):
            return False
        return self._call.lacks(found.gaps.get("new", "")) and self._syntax.counts(found)


def _has_brackets(key: object) -> bool:
    return isinstance(key, str) and ("<" in key or ">" in key)


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    def parameter(key: str, value: object) -> str:
        written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"<parameter={key}>\n{written}\n</parameter>\n"

    def function(call: ToolCall) -> str:
        parameters = "".join(parameter(*each) for each in call.arguments.items())
        return f"{_OPEN}\n<function={call.name}>\n{parameters}</function>\n{_CLOSE}"

    return f"{text}\n\n" * bool(text) + "\n".join(map(function, calls))


def _grammar(trials: "Trials") -> "CallGrammar":
    from pintpot.chat.formats.qwen_grammar import XmlGrammar

    return XmlGrammar(trials)


QWEN = ChatFormat(
    "Qwen's XML",
    sign="<function=",
    call_tags=(_OPEN, "<function="),
    syntaxes=(XmlSyntax, partial(JsonSyntax, (_OPEN,))),
    grammar=_grammar,
    write_calls=_write_calls,
    vllm_parsers=("qwen3", "qwen3_xml"),
)
