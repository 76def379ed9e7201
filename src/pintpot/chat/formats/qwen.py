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
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial

from pintpot.chat import schemas
from pintpot.chat.calls import CallWriter, ToolCall
from pintpot.chat.formats.base import ChatFormat, ReadResult
from pintpot.chat.formats.json_calls import JsonSyntax
from pintpot.chat.grammar.rules import (
    AS_TEMPLATE,
    CallGrammar,
    literal,
    regex_terminal,
    text_without,
)
from pintpot.chat.grammar.strings import STRING_KEYWORDS, string_limits
from pintpot.chat.matching import END, Capture, TagMatch, TagMatcher, TagPattern, TextBuffer
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NAME = r"(?:(?!</|<parameter=|<function=)[^\n\udfff]){1,256}"
_KEY = r"[^<>\n\udfff]{1,256}"
_KEY_TO_LINE_END = r"[^\n\udfff]{1,256}(?=>\n|\Z)"
_ANY_CLOSER: TagPattern = "</", Capture("closer", r"[\w:-]{1,32}"), ">"
_MISSPELT: TagPattern = "\n</parameter", Capture("slip", r"[^<>\n\udfff]{1,64}"), "> "

# For the grammar.
_END_VALUE = r'"\n</parameter>\n"'
# A line that starts with one of these could seem to end its value early.
_RESERVED = ("</parameter", "</function", "<parameter=")
_JSON_CALL = r"/<tool_call>\s*[\[{]/"


def _keys(capture: str, brackets: bool) -> list[TagPattern]:
    """With `brackets`, a key whose tag ends its line is first tried with any `<` and `>`."""
    regexes = [_KEY_TO_LINE_END] * brackets + [_KEY]
    return [("<parameter=", Capture(capture, regex), ">") for regex in regexes]


@lru_cache
def _openers(brackets: bool) -> tuple[TagPattern, ...]:
    heads: list[TagPattern] = [
        (f"{_OPEN} <function=", Capture("name", _NAME), "> "),
        ("^<function=", Capture("offered", _NAME), "> "),
    ]
    tails = [*_keys("key", brackets), ("</function>",), (_CLOSE,), (*_ANY_CLOSER, f" {_CLOSE}")]
    return tuple(head + tail for head in heads for tail in tails)


@lru_cache
def _value_ends(breaks: tuple[str, ...], inline: bool, brackets: bool) -> TagMatcher:
    """`inline` is a value that began on its tag's line, and so may end on it."""
    usual: list[TagPattern] = [*_keys("key", brackets), ("</function>",), (_CLOSE,), (END,)]
    after_close = usual + [(*_ANY_CLOSER, f" {last}") for last in (_CLOSE, END)]
    ends: list[TagPattern] = [("\n</parameter> ", *tail) for tail in after_close]
    ends += [(*_MISSPELT, *tail) for tail in usual]
    ends += [("</parameter> ", *tail) for tail in after_close if inline]
    for close in ("", "</parameter>"):
        ends += [(f"{close}\n</function> {last}",) for last in (_CLOSE, END)]
        ends += [(f"{close}\n", *key) for key in _keys("awaited", brackets)]
    # A key that the schema lacks counts too, unless the value's own closing tag comes next.
    ends += [("</parameter>\n", *key, "\n</parameter>") for key in _keys("data", False)]
    ends += [("</parameter>\n", *key) for key in _keys("new", False)]
    return TagMatcher(*ends, *((text,) for text in breaks))


class XmlSyntax:
    continuers = ()
    closers = ((_CLOSE,),)

    def __init__(self, tools: Mapping[str, Tool], enforced: bool) -> None:
        self.tools = tools
        # Such a key counts only if the request has it, or a line of tags would pass for one.
        self.bracketed = {key for tool in tools.values() for key in tool.keys if _has_brackets(key)}
        self.openers = _openers(bool(self.bracketed))

    def accepts(self, found: TagMatch) -> bool:
        key = found.captures.get("key") or found.captures.get("awaited") or ""
        if _has_brackets(key) and key not in self.bracketed:
            return False
        return "offered" not in found.captures or found.captures["offered"] in self.tools

    def reader(self, found: TagMatch, index: int, breaks: tuple[str, ...] | None) -> "_XmlReader":
        breaks = () if breaks is None else (*breaks, f"\n{_OPEN}\n<function=")
        return _XmlReader(self, found, index, breaks)


class _XmlReader:
    def __init__(
        self, syntax: XmlSyntax, head: TagMatch, index: int, breaks: tuple[str, ...]
    ) -> None:
        name = head.captures.get("name") or head.captures["offered"]
        self._call = CallWriter(syntax.tools.get(name) or Tool(name), index)
        self._syntax = syntax
        self._breaks = breaks
        self._found: TagMatch | None = head
        self._inline: bool | None = None  # None until the value's first character
        self._skip = 0  # the line break that opens a value

    def read(self, buffer: TextBuffer) -> ReadResult:
        taken: list[str] = []
        while found := self._found or self._read_value(buffer, taken):
            self._found = None
            if found.pattern[0] in self._breaks:
                return ReadResult("".join(taken), state="broken")
            if "data" in found.captures:
                taken.append(buffer.take(found.text.rindex("\n")))
                self._write(taken[-1])
                continue
            taken.append(buffer.take(len(found.text)))
            if not (
                key := next(filter(None, map(found.captures.get, ("key", "awaited", "new"))), "")
            ):
                closed = found.text.endswith((_CLOSE, END))
                return ReadResult(
                    "".join(taken), self._call.take(True), "closed" if closed else "wrapped"
                )
            self._call.begin(key)
            self._inline = None
        return ReadResult("".join(taken), self._call.take())

    def _read_value(self, buffer: TextBuffer, taken: list[str]) -> TagMatch | None:
        if self._inline is None:
            if not buffer:
                return None
            self._inline = buffer.peek(1) != "\n"
            self._skip = int(not self._inline)
        ends = _value_ends(self._breaks, self._inline, bool(self._syntax.bracketed))
        text, found = buffer.take_until(ends, self._accepts)
        self._write(text)
        taken.append(text)
        return found

    def _write(self, text: str) -> None:
        if text:
            self._call.write(text[self._skip :])
            self._skip = 0

    def _accepts(self, found: TagMatch) -> bool:
        if "awaited" in found.captures and not self._call.awaits(found.captures["awaited"]):
            return False
        return self._call.lacks(found.captures.get("new", "")) and self._syntax.accepts(found)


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


class XmlGrammar(CallGrammar):
    """Whatever it allows, `XmlSyntax` must read back as the same calls."""

    _NO_ARGUMENTS = '""'

    def _function(self, tool: str, forms: str) -> str:
        return f"{literal(tool + '>')} NEWLINE ({forms})"

    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        more = r'("\n" OPEN call)*' if parallel else ""
        return [
            f"calls: OPEN call {more}",
            "in_text: prose call",
            r'prose[lazy]: (TEXT ("\n" | "<tool_call>" /\s*/))? "<function="',
            r'OPEN: "<tool_call>\n<function="',
            r'NEWLINE: "\n"',
            r'call: function "</function>" "\n</tool_call>"',
            r'free: ("<parameter=" /[^<>\n]{1,256}>/ STRING)*',
            f"STRING: LINES {_END_VALUE}",
            f"TEXT: {text_without(pattern=_JSON_CALL)}",
            _lines(),
        ]

    def _member(self, key: str, value: str) -> str:
        return f'"<parameter=" {literal(key + ">")} {value}'

    def _value(self, parameter: Parameter, root: Schema) -> str:
        """From its opening line break to its closing tag."""
        branches = map(schemas.without_notes, parameter.branches)
        options = [option for branch in branches for option in self._options(branch, root)]
        return " | ".join(dict.fromkeys(options))

    def _options(self, schema: Schema, root: Schema) -> Iterator[str]:
        self._validator.check_time()
        if values := schemas.choices(schema):
            for value in values:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                yield literal(f"\n{text}\n</parameter>\n")
            return
        kinds = schemas.types(schema)
        if "string" in kinds:
            yield self._string(schema)
        if "null" in kinds:
            yield literal("\nnull\n</parameter>\n")
        if others := sorted(kinds - {"string", "null"}):
            rule = self._schema_rules.json({**schema, "type": others}, AS_TEMPLATE, root)
            yield f"NEWLINE {self._rule('json', rule)} {_END_VALUE}"

    def _string(self, schema: Schema) -> str:
        body, left_out = "LINES", schema.keys() & STRING_KEYWORDS
        for keywords, limit in string_limits(schema).items():
            both = rf'{body} & ("\n" {limit})'
            if self._validator.compiles(f"start: BODY\nBODY: {both}\n{_lines()}"):
                body, left_out = both, left_out.difference(keywords)
        self._schema_rules.left_out.update(left_out)
        return "STRING" if body == "LINES" else self._rule("STRING", f"({body}) {_END_VALUE}")


@cache
def _lines() -> str:
    """A string with the line break before it. Written with `~`, it exhausts llguidance's lexer."""
    return "LINES: " + regex_terminal(rf"(\n{_line_not_starting_with(_RESERVED)})+", "")


def _line_not_starting_with(starts: Sequence[str]) -> str:
    firsts = sorted({start[0] for start in starts})
    options = [rf"[^{''.join(firsts)}\n].*"]
    for first in firsts:
        rests = [start[1:] for start in starts if start[0] == first]
        if all(rests):
            options.append(first + _line_not_starting_with(rests))
    return f"({'|'.join(options)})?"


QWEN = ChatFormat(
    "Qwen's XML",
    signature="<function=",
    call_tags=(_OPEN, "<function="),
    syntaxes=(XmlSyntax, partial(JsonSyntax, (_OPEN,))),
    grammar=XmlGrammar,
    write_calls=_write_calls,
    vllm_parsers=("qwen3", "qwen3_xml"),
)
