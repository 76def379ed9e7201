"""The grammar of Gemma 4's calls. Only numbers are as in JSON, so it walks the schema itself."""

from collections.abc import Iterator

from pintpot.chat import schemas
from pintpot.chat.formats.gemma4_calls import CLOSE, OPEN, QUOTE, UNCLOSED, write_key, write_value
from pintpot.chat.grammar.rules import ANY, AS_TEMPLATE, CallGrammar, literal, text_without
from pintpot.chat.grammar.strings import STRING_KEYWORDS, string_limits
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter, Tool

_QUOTE = literal(QUOTE)
_BODY = f"BODY: {text_without([QUOTE, UNCLOSED])}"
_OF_NUMBERS = frozenset(
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
)
_HANDLED = _OF_NUMBERS | {"enum", "const", "minItems", "maxItems"} | STRING_KEYWORDS - {"not", "if"}
_MAX_COUNTED_ITEMS = 256


class GemmaGrammar(CallGrammar):
    """Whatever it allows, `GemmaSyntax` must read back as the same calls."""

    _NO_ARGUMENTS = '"{}"'
    _depth = 0

    def _function(self, tool: str, forms: str) -> str:
        return f"{literal(tool)} ({forms})"

    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        return [
            f"calls: (OPEN call){'+' * parallel}",
            "in_text: prose call",
            "prose[lazy]: TEXT OPEN",
            f'call: "call:" function {literal(CLOSE)}',
            'free: "{" (KEY any ("," KEY any)*)? "}"',
            'any: STRING | NUMBER | "true" | "false" | "null" | free | "[" (any ("," any)*)? "]"',
            f"OPEN: {literal(OPEN)}",
            r"KEY: /[A-Za-z0-9_$.-]{1,256}:/ | STRING " + '":"',
            r"NUMBER: /-?(0|[1-9][0-9]{0,31})(\.[0-9]{1,32})?/",
            f"STRING: {_QUOTE} BODY {_QUOTE}",
            f"TEXT: {ANY}",
            _BODY,
        ]

    def _member(self, key: str, value: str) -> str:
        return f"{literal(write_key(key) + ':')} {value}"

    def _members(self, members: list[str], required: int) -> str:
        return f'"{{" {self._in_any_order(members, required, separator=",")} "}}"'

    def _value(self, parameter: Parameter, root: Schema) -> str:
        if self._depth > schemas.MAX_DEPTH:
            self._schema_rules.left_out.add("its shape")
            return "any"
        self._depth += 1
        options = [option for each in parameter.branches for option in self._options(each, root)]
        self._depth -= 1
        return " | ".join(dict.fromkeys(options))

    def _options(self, schema: Schema, root: Schema) -> Iterator[str]:
        self._validator.check_time()
        if values := schemas.choices(schema):
            yield from (literal(write_value(value)) for value in values)
            return
        self._schema_rules.left_out |= schema.keys() & schemas.LIMITS - _HANDLED
        if (kinds := schemas.types(schema)) == schemas.TYPES:
            self._schema_rules.left_out |= schema.keys() & schemas.LIMITS
            yield "any"
            return
        if "string" in kinds:
            yield self._string(schema)
        if "array" in kinds:
            yield self._array(schema, root)
        if "object" in kinds:
            yield self._object(schema, root)
        if others := sorted(kinds - {"string", "array", "object"}):
            limits = {key: value for key, value in schema.items() if key in _OF_NUMBERS}
            yield self._rule(
                "json", self._schema_rules.json(limits | {"type": others}, AS_TEMPLATE)
            )

    def _string(self, schema: Schema) -> str:
        body, left_out = "BODY", schema.keys() & STRING_KEYWORDS
        for keywords, limit in string_limits(schema).items():
            if self._validator.compiles(f"start: BOTH\nBOTH: {body} & {limit}\n{_BODY}"):
                body, left_out = f"{body} & {limit}", left_out.difference(keywords)
        self._schema_rules.left_out.update(left_out)
        return "STRING" if body == "BODY" else self._rule("STRING", f"{_QUOTE} ({body}) {_QUOTE}")

    def _array(self, schema: Schema, root: Schema) -> str:
        if firsts := schemas.listed(schema.get("prefixItems")):  # a tuple
            items = (self._named(Parameter(each, root), root) for each in firsts)
            return '"[" ' + ' "," '.join(items) + ' "]"'
        item = self._named(Parameter(schema.get("items"), root), root)
        least, most = self._count(schema, "minItems") or 0, self._count(schema, "maxItems")
        if most == 0:
            return '"[]"'
        later = f"{max(least - 1, 0)},{'' if most is None else max(most, least) - 1}"
        return f'"[" ({item} ("," {item}){{{later}}}){"?" * (not least)} "]"'

    def _count(self, schema: Schema, keyword: str) -> int | None:
        if type(count := schema.get(keyword)) is int and 0 <= count <= _MAX_COUNTED_ITEMS:
            return count
        self._schema_rules.left_out |= schema.keys() & {keyword}
        return None

    def _object(self, schema: Schema, root: Schema) -> str:
        others = schemas.mapping(schema.get("additionalProperties"))
        declared = schemas.mapping(schema.get("properties"))
        if members := {**dict.fromkeys(schemas.required(schema), others), **declared}:
            return self._arguments(Tool("", root), {**schema, "properties": members})
        if schema.get("additionalProperties") is False:
            return self._NO_ARGUMENTS
        member = f"KEY {self._named(Parameter(others, root), root)}"
        return f'"{{" ({member} ("," {member})*)? "}}"'
