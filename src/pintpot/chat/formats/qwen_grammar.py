"""The grammar of Qwen3.6's calls. What it allows, `qwen.py` must read back as the same calls."""

import json
from collections.abc import Iterator, Sequence
from functools import cache

from llguidance import regex_to_lark

from pintpot.chat import schemas
from pintpot.chat.grammar.rules import AS_TEMPLATE, CallGrammar, literal, text_without
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter, Tool

_MAX_COUNTED = 4096  # while characters are counted, no token can reuse the last one's mask
_CLOSE = r'"\n</parameter>\n"'
# A line that starts with one of these could seem to end its value early.
_RESERVED = ("</parameter", "</function", "<parameter=")
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
}
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength", "not", "if"}
_JSON_CALL = r"/<tool_call>\s*[\[{]/"


class XmlGrammar(CallGrammar):
    def _function(self, tool: Tool, enforce: bool) -> str:
        forms = [self._arguments(tool, form) for form in tool.forms] if enforce else ["free"]
        return f"{literal(tool.name + '>')} NEWLINE ({' | '.join(forms)})"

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
            f"STRING: LINES {_CLOSE}",
            f"TEXT: {text_without(pattern=_JSON_CALL)}",
            _lines(),
        ]

    def _no_parameters(self) -> str:
        return '""'

    def _member(self, key: str, value: str) -> str:
        return f'"<parameter=" {literal(key + ">")} {value}'

    def _members(self, members: list[str], required: int) -> str:
        return self._in_any_order(members, required)

    def _value(self, parameter: Parameter, root: Schema) -> str:
        """From its opening line break to its closing tag."""
        branches = map(schemas.without_notes, parameter.branches)
        options = [option for branch in branches for option in self._options(branch, root)]
        return " | ".join(dict.fromkeys(options))

    def _options(self, schema: Schema, root: Schema) -> Iterator[str]:
        self._trials.check_time()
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
            yield f"NEWLINE {self._rule('json', rule)} {_CLOSE}"

    def _string(self, schema: Schema) -> str:
        limits: dict[tuple[str, ...], str] = {}  # by the keywords that ask for them
        if isinstance(pattern := schema.get("pattern"), str):
            whole = _whole_match(pattern.encode(errors="replace").decode())
            limits["pattern",] = f"/{regex_to_lark(whole, 'dw')}/"
        if shape := _FORMATS.get(str(schema.get("format"))):
            limits["format",] = f"/{shape}/"
        lengths = {
            key: n
            for key in ("minLength", "maxLength")
            if type(n := schema.get(key)) is int and 0 <= n <= _MAX_COUNTED
        }
        if lengths:
            least, most = lengths.get("minLength", 0), lengths.get("maxLength", "")
            limits[*lengths] = f"/(?s:.{{{least},{most}}})/"
        body, left_out = "LINES", schema.keys() & _OF_STRINGS
        for keywords, limit in limits.items():
            both = rf'{body} & ("\n" {limit})'
            if self._trials.compiles(f"start: BODY\nBODY: {both}\n{_lines()}"):
                body, left_out = both, left_out.difference(keywords)
        self._schema_rules.leave_out(*left_out)
        return "STRING" if body == "LINES" else self._rule("STRING", f"({body}) {_CLOSE}")


@cache
def _lines() -> str:
    """A string with the line break before it. Written with `~`, it exhausts llguidance's lexer."""
    return rf"LINES: /(\n{regex_to_lark(_line_not_starting_with(_RESERVED), '')})+/"


def _line_not_starting_with(starts: Sequence[str]) -> str:
    firsts = sorted({start[0] for start in starts})
    options = [rf"[^{''.join(firsts)}\n].*"]
    for first in firsts:
        rests = [start[1:] for start in starts if start[0] == first]
        if all(rests):
            options.append(first + _line_not_starting_with(rests))
    return f"({'|'.join(options)})?"


def _whole_match(pattern: str) -> str:
    """A schema's pattern matches anywhere unless it is anchored; a terminal matches the whole."""
    anchored_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    core = pattern.removeprefix("^")[: -1 if anchored_end else None]
    core = core.replace("$|^", "|")
    return (
        f"{'' if pattern.startswith('^') else '(?s:.*)'}({core}){'' if anchored_end else '(?s:.*)'}"
    )
