"""What the grammars of all chat formats share, in llguidance's Lark."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable

from pintpot.chat import schemas
from pintpot.chat.grammar.schema_rules import SchemaRules
from pintpot.chat.grammar.validator import GrammarValidator
from pintpot.chat.matching import MAX_SPACE
from pintpot.chat.schemas import Schema
from pintpot.chat.surrogates import encodable
from pintpot.chat.tools import Parameter, Tool

# As templates write it, so that the next prompt repeats the output and the cache holds.
AS_TEMPLATE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPACE = rf"/\s{{0,{MAX_SPACE}}}/"
ANY = "/(?s:.*)/"

_MAX_FREE_ORDER = 64  # a rule's parameter has this many bits


class CallGrammar(ABC):
    """The grammar of an answer with tool calls. Each chat format has a subclass."""

    _NO_ARGUMENTS: str  # the rule for a tool that takes none

    def __init__(self, validator: GrammarValidator) -> None:
        self._validator = validator
        self._schema_rules = SchemaRules(validator)
        self._rules: list[str] = []
        self._values: dict[str, str] = {}  # by schema, since tools have much in common
        self._functions: list[str] = []

    def add(self, tool: Tool, enforce: bool) -> set[str]:
        """Returns the keywords of its schema that are not enforced."""
        forms = [self._arguments(tool, each) for each in tool.variants] if enforce else ["free"]
        self._functions.append(self._function(tool.name, " | ".join(forms)))
        left_out = self._schema_rules.take_left_out()
        # Arguments are written one by one, so no keyword on the whole object is enforced.
        on_whole = (schema.keys() & schemas.LIMITS for schema in tool.variants)
        return left_out.union(*on_whole) if enforce else set()

    def text(self, required: bool, parallel: bool, instead: str | None, binding: bool) -> str:
        """The Lark. `instead` is the rule for an answer without calls; by default, any text.

        Text must be allowed after a call, or one that is only an example could not be closed.
        A `binding` grammar also forbids the syntaxes that it does not constrain.
        """
        rules = [
            f"start: {self._start(required, bool(instead))}",
            f"instead: {instead or 'TEXT'}",
            f"function: {' | '.join(self._functions)}",
            *self._outline(parallel, binding),
        ]
        return "\n".join(rules + self._rules)

    def _start(self, required: bool, has_instead: bool) -> str:
        return "calls" if required else "calls | instead" if has_instead else "in_text* TEXT"

    @abstractmethod
    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        """Rules over `function`. They define `calls`, `in_text` (text, then a call), `TEXT`, and
        `free`, which is any arguments."""

    @abstractmethod
    def _function(self, tool: str, forms: str) -> str:
        """One tool's call, given its name and the alternatives for its arguments."""

    @abstractmethod
    def _member(self, key: str, value: str) -> str: ...

    def _members(self, members: list[str], required: int) -> str:
        return self._in_any_order(members, required)

    @abstractmethod
    def _value(self, parameter: Parameter, root: Schema) -> str: ...

    def _arguments(self, tool: Tool, variant: Schema) -> str:
        required = dict.fromkeys(schemas.required(variant))
        properties = schemas.mapping(variant.get("properties"))
        keys = list(dict.fromkeys([*required, *properties]))
        if not keys:
            closed = "properties" in variant or variant.get("additionalProperties") is False
            return self._NO_ARGUMENTS if closed or not variant else "free"
        members = []
        for key in keys:
            self._validator.check_time()
            own = Parameter(properties[key], tool.schema) if key in properties else None
            members.append(self._member(key, self._named(own or tool.parameter(key), tool.schema)))
        return self._members(members, len(required))

    def _named(self, parameter: Parameter, root: Schema) -> str:
        text = json.dumps(list(map(schemas.without_notes, parameter.branches)), default=str)
        identity = f"{text}{id(root)}" if '"$ref"' in text else text
        if identity not in self._values:
            place = len(self._rules)
            self._values[identity] = self._rule("value", "")  # named first: it may refer to itself
            body = self._value(parameter, root)
            self._rules[place] += body
        return self._values[identity]

    def _in_any_order(self, members: list[str], required: int, separator: str = "") -> str:
        """The `required` ones are listed first. Too many members must come in their order."""
        gap = f"{literal(separator)} " if separator else ""
        if len(members) > _MAX_FREE_ORDER:
            return self._in_order(members, required, gap)
        end = f'"" %if {f"is_ones([0:{required}])" if required else "true"}'
        later = f"members_{len(self._rules)}"
        first = f"first_{later}" if gap else later
        for name, before in {first: "", later: gap}.items():
            options = [
                f"{before}{member} {later}::set_bit({i}) %if bit_clear({i})"
                for i, member in enumerate(members)
            ]
            self._rules.append(f"{name}::_ : " + "\n  | ".join([end, *options]))
        return f"{first}::0x0"

    def _in_order(self, members: list[str], required: int, gap: str) -> str:
        rest, starts = '""', []
        for index, member in reversed(list(enumerate(members))):
            starts.append(f"{member} {rest}")
            rest = self._rule("rest", f"({gap}{member}){'?' * (index >= required)} {rest}")
        return f"({starts[-1]})" if required else f"({' | '.join(starts)})?"

    def _rule(self, kind: str, body: str) -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(texts: Iterable[str] = (), pattern: str = "") -> str:
    """A terminal for any text that holds none of `texts`, and nothing that fits `pattern`."""
    banned = " | ".join([*map(literal, texts), *filter(None, [pattern])])
    return f"{ANY} & ~({ANY} ({banned}) {ANY})" if banned else ANY


def regex_terminal(regex: str, ascii_classes: str = "dw") -> str:
    """A terminal that matches the whole regex. The `ascii_classes` match only ASCII."""
    from llguidance import regex_to_lark  # slow to load, and most requests need no grammar

    return f"/{regex_to_lark(encodable(regex), ascii_classes)}/"
