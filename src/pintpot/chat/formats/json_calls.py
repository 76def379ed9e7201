"""The parser and grammar for formats whose calls are JSON after a tag, alone or in a list.

<tool_call>{"name": NAME, "arguments": {...}}</tool_call>
<tool_call>[{"arguments": {...}, "name": NAME}, ...]
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from pintpot.chat import schemas
from pintpot.chat.calls import CallPiece, new_call_id
from pintpot.chat.formats.base import ReadResult
from pintpot.chat.grammar.rules import AS_TEMPLATE, SPACE, CallGrammar, literal, text_without
from pintpot.chat.grammar.validator import GrammarValidator
from pintpot.chat.matching import END, TagMatch, TextBuffer
from pintpot.chat.schemas import Schema
from pintpot.chat.surrogates import encodable
from pintpot.chat.tools import MAX_NESTING, Parameter, Tool, read_value, too_deep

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

    def accepts(self, found: TagMatch) -> bool:
        return True

    def reader(self, found: TagMatch, index: int, breaks: tuple[str, ...] | None) -> "JsonReader":
        held = breaks is not None
        return JsonReader(found.text[:-1], index, held, self._enforced, self._id_suffix)


class JsonReader:
    """Finds the object's end. Constrained arguments are valid JSON, and stream as they come.

    Others may need repair, so they wait for that end, as do those that come before the name.
    """

    def __init__(
        self,
        opener: str,
        index: int,
        held: bool,
        enforced: bool,
        id_suffix: Callable[[str], str] = lambda text: "",
        name: str = "",
    ) -> None:
        """With a `name`, which the opener has given, the object is only the arguments."""
        self._opener = opener  # what comes before the brace
        self._id_suffix = id_suffix
        self._index = index
        self._held = held
        self._streams = enforced and not held
        self._begun = False
        self._object = [f'{{"name": {json.dumps(name)}, "arguments": '] * bool(name)
        self._depth = self._outside = len(self._object)
        self._quote = ""
        self._name = ""  # once the arguments are being sent
        # Places in `_object`: the arguments' two braces, and the first part that is not sent.
        self._start = self._end = self._sent = 0

    def read(self, buffer: TextBuffer) -> ReadResult:
        first = len(self._object)
        opener, self._begun = buffer.take(0 if self._begun else len(self._opener)), True
        ended = self._scan(buffer)
        text = opener + "".join(self._object[first:])
        if not ended:
            return ReadResult(text, self._unsent())
        if self._name:
            return self._finish_stream(text)
        if not (call := self._whole()):
            return ReadResult(text, state="broken")
        return ReadResult(text, (CallPiece(self._index, self._id, *call, True, True),), "wrapped")

    @cached_property
    def _id(self) -> str:
        return new_call_id() + self._id_suffix(self._opener + "".join(self._object))

    def _scan(self, buffer: TextBuffer) -> bool:
        """True at the object's end, or at something that no object has."""
        while True:
            self._object.append(buffer.take_run(_PLAIN[self._quote]))
            char = buffer.peek(1)
            if char == "\n" and self._held:  # inside a string, which may never be closed
                return True
            if not char or (char == "\\" and len(buffer) < 2):
                return False
            if char == END or buffer.peek(2) == f"\\{END}" or (char in "<`~" and not self._quote):
                return True
            self._object.append(buffer.take(2 if char == "\\" else 1))
            if self._quote:
                self._quote = "" if char == self._quote else self._quote
            elif char in "\"'":
                self._quote = char
            else:
                self._depth += 1 if char in "[{" else -1
                if self._streams and self._depth == 2:
                    self._begin_stream()
                elif self._name and self._depth == 1:
                    self._end = self._end or len(self._object) - 1
                if self._depth == self._outside:
                    return True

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

    def _finish_stream(self, text: str) -> ReadResult:
        arguments = "".join(self._object[self._start : self._end + 1])
        if self._depth == self._outside and _is_valid(arguments):
            return ReadResult(text, self._unsent(last=True), "wrapped")
        return ReadResult(text, state="broken")  # only if the grammar gave up

    def _whole(self) -> tuple[str, str] | None:
        """Its name, and its arguments as JSON. Models often leave out the last brace."""
        with suppress(ValueError):
            call = read_value("".join(self._object) + "}" * (self._depth == 1))
            call = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
                text = json.dumps(_arguments(call), ensure_ascii=False, allow_nan=False)
                if _is_valid(text):
                    return name, encodable(text, "backslashreplace")
        return None


def _arguments(call: dict[str, Any]) -> object:
    """None if they are there under a name that no model is known to use."""
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    return read_value(arguments) if isinstance(arguments, str) else arguments


def _is_valid(arguments: str) -> bool:
    with suppress(ValueError, RecursionError):
        value = json.loads(arguments)
        return isinstance(value, dict) and not too_deep(value, MAX_NESTING // 2)
    return False


class Delimiters(NamedTuple):
    """The text around the calls' objects."""

    tags: tuple[str, ...]  # any one of them comes first
    opening: str
    between: str
    closing: str


class JsonValues(CallGrammar):
    """The arguments as a JSON object, spaced as the next prompt will have them."""

    _NO_ARGUMENTS = '"{}"'
    _SEPARATORS = ", ", ": "

    def _free(self) -> str:
        return f"free: {self._json({'type': 'object'})}"

    def _member(self, key: str, value: str) -> str:
        return f"{literal(json.dumps(key, ensure_ascii=False) + self._SEPARATORS[1])} {value}"

    def _members(self, members: list[str], required: int) -> str:
        return f'"{{" {self._in_any_order(members, required, self._SEPARATORS[0])} "}}"'

    def _value(self, parameter: Parameter, root: Schema) -> str:
        branches = [schemas.without_notes(branch) for branch in parameter.branches]
        return self._json(branches[0] if len(branches) == 1 else {"anyOf": branches}, root)

    def _json(self, schema: Schema, root: Schema | None = None) -> str:
        spacing = dict(zip(("item_separator", "key_separator"), self._SEPARATORS, strict=True))
        return self._schema_rules.json(schema, AS_TEMPLATE | spacing, root)


class JsonGrammar(JsonValues):
    """Whatever it allows, `JsonSyntax` must read back as the same calls."""

    def __init__(
        self,
        validator: GrammarValidator,
        delimiters: Delimiters,
        name_may_follow: bool = False,
        other_start: str = "",
    ) -> None:
        """A call in another syntax may begin with `other_start`, unless the grammar is binding."""
        super().__init__(validator)
        self._delimiters = delimiters
        self._name_may_follow = name_may_follow
        self._other_start = other_start

    def _function(self, tool: str, forms: str) -> str:
        name = literal(f'"name": {json.dumps(tool, ensure_ascii=False)}')
        arguments = self._rule("forms", forms)
        orders = [f'{name} ", " ARGUMENTS {arguments}', f'ARGUMENTS {arguments} ", " {name}']
        return " | ".join(orders[: 1 + self._name_may_follow])

    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        delimiters, other = self._delimiters, self._other_start
        first, closing = literal(delimiters.opening + "{"), literal(delimiters.closing)
        more = f"({literal(delimiters.between + '{')} call)*" if parallel else ""
        # Where the model may go on in text, its next tag is left to `prose`.
        in_list = delimiters.between.startswith(",")
        rest = f"call {more * in_list} {closing}"
        after_tag = f"{first} {rest}"
        if other and not binding:
            after_tag += f" | {literal(delimiters.opening + other)}"
        return [
            f"calls: TAG {first} call {more} {closing}",
            f"in_text: tag_starts_line ({after_tag}) | object_follows_tag {rest}",
            r'tag_starts_line[lazy]: (TEXT "\n")? TAG',
            f'object_follows_tag[lazy]: TEXT TAG {SPACE} ("[" {SPACE})? "{{"',
            'call: function "}"',
            f"TEXT: {text_without([other] * binding if other else [])}",
            f"TAG: {' | '.join(map(literal, delimiters.tags))}",
            r'ARGUMENTS: "\"arguments\": "',
            self._free(),
        ]
