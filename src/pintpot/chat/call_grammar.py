"""The grammar of an answer with tool calls, in llguidance's Lark.

Whatever it allows, `parser.py` must read back as the same calls.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from llguidance import regex_to_lark

from pintpot.chat import schemas
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter, Tool
from pintpot.chat.trials import Trials

_MAX_FREE_ORDER = 64  # a rule's parameter has this many bits
_MAX_COUNTED = 4096  # while characters are counted, no token can reuse the last one's mask
_CLOSE = r'"\n</parameter>\n"'
# A line that starts with one of these could seem to end its value early.
_RESERVED = ("</parameter>", "</function", "<parameter=")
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
_LENIENT = {"lenient": True, "coerce_one_of": True}
# As the template writes it, so that the next prompt repeats the output and the cache holds.
_AS_TEMPLATE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDED_SPACE = {"whitespace_pattern": r"[ \t\n]{1,40}"}  # or a model can pad for ever

ANY_TEXT = "start: /(?s:.*)/"
NO_CALLS = """start: TEXT
TEXT: /(?s:.*)/ & ~/(?s:.*)(<tool_call>|<function=)(?s:.*)/"""


def json_rule(schema: Schema, trials: Trials) -> str:
    """As much of the schema as can be enforced."""
    kinds = Parameter(schema, schema).types
    options = (schema, schemas.loosen(schema), {"type": sorted(kinds)})
    return _first((_json(each, _BOUNDED_SPACE) for each in options), trials)


class CallGrammar:
    """Parameters may come in any order. What cannot be enforced of a schema is left out."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._rules: list[str] = []
        self._values: dict[str, str] = {}  # by schema, since tools have much in common
        self._functions: list[str] = []

    def add(self, tool: Tool, enforce: bool) -> None:
        forms = [self._arguments(tool, form) for form in tool.forms] if enforce else ["free*"]
        self._functions.append(f"{_literal(tool.name + '>')} NEWLINE ({' | '.join(forms)})")

    def text(self, required: bool, parallel: bool, instead: str | None) -> str:
        """`instead` is the rule for an answer without calls; by default any text may come first."""
        more = r'("\n" OPEN call)*' if parallel else ""
        start = f"OPEN call {more}"
        if not required:
            start = f"{start} | instead" if instead else f"ANY | prose call {more}"
        rules = [
            f"start: {start}",
            f"instead: {instead or 'ANY'}",
            r'prose[lazy]: (ANY ("\n" | "<tool_call>" /\s*/))? "<function="',
            r'OPEN: "<tool_call>\n<function="',
            r'NEWLINE: "\n"',
            r'call: function "</function>" "\n</tool_call>"',
            f"function: {' | '.join(self._functions)}",
            r'free: "<parameter=" /[^<>\n]{1,256}>/ STRING',
            f"STRING: LINES {_CLOSE}",
            "ANY: /(?s:.*)/",
            _lines(),
        ]
        return "\n".join(rules + self._rules)

    def _arguments(self, tool: Tool, form: Schema) -> str:
        required = dict.fromkeys(schemas.required(form))
        properties = schemas.mapping(form.get("properties"))
        keys = list(dict.fromkeys([*required, *properties]))
        if not keys:
            closed = "properties" in form or form.get("additionalProperties") is False
            return '""' if closed or not form else "free*"
        parts = []
        for key in keys:
            self._trials.check_time()
            own = Parameter(properties[key], tool.schema) if key in properties else None
            value = self._value(own or tool.parameter(key), tool.schema)
            parts.append(f'"<parameter=" {_literal(key + ">")} {value}')
        if len(keys) > _MAX_FREE_ORDER:
            marks = ["" if key in required else "?" for key in keys]
            return " ".join(f"({part}){mark}" for part, mark in zip(parts, marks, strict=True))
        name = f"arguments_{len(self._rules)}"
        end = f"is_ones([0:{len(required)}])" if required else "true"
        options = [
            f"{part} {name}::set_bit({i}) %if bit_clear({i})" for i, part in enumerate(parts)
        ]
        self._rules.append(f'{name}::_ : "" %if {end}\n  | ' + "\n  | ".join(options))
        return f"{name}::0x0"

    def _value(self, parameter: Parameter, root: Schema) -> str:
        """The name of a rule for a value, from its opening line break to its closing tag."""
        schemas_of = [_without_notes(branch) for branch in parameter.branches]
        text = json.dumps(schemas_of, default=str)
        identity = f"{text}{id(root)}" if '"$ref"' in text else text
        if identity not in self._values:
            options = [option for each in schemas_of for option in self._options(each, root)]
            self._values[identity] = self._rule("value", " | ".join(dict.fromkeys(options)))
        return self._values[identity]

    def _options(self, schema: Schema, root: Schema) -> Iterator[str]:
        self._trials.check_time()
        if values := schemas.choices(schema):
            for value in values:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                yield _literal(f"\n{text}\n</parameter>\n")
            return
        kinds = schemas.types(schema)
        if "string" in kinds:
            yield self._string(schema)
        if "null" in kinds:
            yield _literal("\nnull\n</parameter>\n")
        if others := sorted(kinds - {"string", "null"}):
            exact = {**schema, "type": others}
            whole = _with_root(exact, root)
            tries = (whole, _with_root(schemas.loosen(exact), schemas.loosen(root)))
            rules = (_json(each, _AS_TEMPLATE) for each in (*tries, {"type": others}))
            yield f"NEWLINE {self._rule('json', _first(rules, self._trials))} {_CLOSE}"

    def _string(self, schema: Schema) -> str:
        limits = []
        if isinstance(pattern := schema.get("pattern"), str):
            whole = _whole_match(pattern.encode(errors="replace").decode())
            limits.append(f"/{regex_to_lark(whole, 'dw')}/")
        if shape := _FORMATS.get(str(schema.get("format"))):
            limits.append(f"/{shape}/")
        least, most = schema.get("minLength"), schema.get("maxLength")
        lengths = [n if type(n) is int and 0 <= n <= _MAX_COUNTED else "" for n in (least, most)]
        if lengths != ["", ""]:
            limits.append(f"/(?s:.{{{lengths[0] or 0},{lengths[1]}}})/")
        body = "LINES"
        for limit in limits:
            both = rf'{body} & ("\n" {limit})'
            if self._trials.compiles(f"start: BODY\nBODY: {both}\n{_lines()}"):
                body = both
        return "STRING" if body == "LINES" else self._rule("STRING", f"({body}) {_CLOSE}")

    def _rule(self, kind: str, body: str) -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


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


def _first(rules: Iterator[str], trials: Trials) -> str:
    usable = (rule for rule in rules if trials.compiles(f"start: {rule}"))
    return next(usable, _json({}, _BOUNDED_SPACE))


def _json(schema: Schema, options: dict[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LENIENT | options}, default=str)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _without_notes(schema: Schema) -> Schema:
    return {k: v for k, v in schema.items() if k not in ("description", "title", "default")}


def _whole_match(pattern: str) -> str:
    """A schema's pattern matches anywhere unless it is anchored; a terminal matches the whole."""
    anchored_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    core = pattern.removeprefix("^")[: -1 if anchored_end else None]
    core = core.replace("$|^", "|")
    return (
        f"{'' if pattern.startswith('^') else '(?s:.*)'}({core}){'' if anchored_end else '(?s:.*)'}"
    )


def _with_root(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    moved: Schema = _move_references(schema)
    return schema if moved == schema else {**moved, "$defs": {"root": _move_references(root)}}


def _move_references(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_move_references(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {k: _move_references(v) for k, v in node.items() if k not in ("$id", "$schema")}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
