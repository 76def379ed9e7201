"""The grammar of calls that are JSON objects. What it allows, `json_calls.py` must read back."""

import json
from typing import NamedTuple

from pintpot.chat import schemas
from pintpot.chat.grammar.precheck import Trials
from pintpot.chat.grammar.rules import AS_TEMPLATE, SPACE, CallGrammar, literal, text_without
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter, Tool


class Punctuation(NamedTuple):
    """What stands around the objects."""

    tags: tuple[str, ...]  # any one of them comes first
    opening: str
    between: str
    closing: str


class JsonGrammar(CallGrammar):
    def __init__(
        self,
        trials: Trials,
        marks: Punctuation,
        name_may_follow: bool = False,
        other_start: str = "",
    ) -> None:
        """A call in another syntax may begin with `other_start`, unless the grammar is binding."""
        super().__init__(trials)
        self._marks = marks
        self._name_may_follow = name_may_follow
        self._other_start = other_start

    def _function(self, tool: Tool, enforce: bool) -> str:
        forms = [self._arguments(tool, form) for form in tool.forms] if enforce else ["free"]
        name = literal(f'"name": {json.dumps(tool.name, ensure_ascii=False)}')
        arguments = self._rule("forms", " | ".join(forms))
        orders = [f'{name} ", " ARGUMENTS {arguments}', f'ARGUMENTS {arguments} ", " {name}']
        return " | ".join(orders[: 1 + self._name_may_follow])

    def _outline(self, parallel: bool, binding: bool) -> list[str]:
        marks, other = self._marks, self._other_start
        more = f"({literal(marks.between + '{')} call)*" if parallel else ""
        # Where the model may go on in text, its next tag is left to `prose`.
        in_list = marks.between.startswith(",")
        rest = f"call {more * in_list} {literal(marks.closing)}"
        after_tag = f"{literal(marks.opening + '{')} {rest}"
        if other and not binding:
            after_tag += f" | {literal(marks.opening + other)}"
        return [
            f"calls: TAG {literal(marks.opening + '{')} call {more} {literal(marks.closing)}",
            f"in_text: tag_starts_line ({after_tag}) | object_follows_tag {rest}",
            r'tag_starts_line[lazy]: (TEXT "\n")? TAG',
            f'object_follows_tag[lazy]: TEXT TAG {SPACE} ("[" {SPACE})? "{{"',
            'call: function "}"',
            f"TEXT: {text_without([other] * binding if other else [])}",
            f"TAG: {' | '.join(map(literal, marks.tags))}",
            r'ARGUMENTS: "\"arguments\": "',
            f"free: {self._schema_rules.json({'type': 'object'}, AS_TEMPLATE)}",
        ]

    def _no_parameters(self) -> str:
        return '"{}"'

    def _member(self, key: str, value: str) -> str:
        return f"{literal(json.dumps(key, ensure_ascii=False) + ': ')} {value}"

    def _members(self, members: list[str], required: int) -> str:
        return f'"{{" {self._in_any_order(members, required, separator=", ")} "}}"'

    def _value(self, parameter: Parameter, root: Schema) -> str:
        branches = [schemas.without_notes(branch) for branch in parameter.branches]
        schema = branches[0] if len(branches) == 1 else {"anyOf": branches}
        return self._schema_rules.json(schema, AS_TEMPLATE, root)
