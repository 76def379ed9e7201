"""Granite 3's calls: one tag, then a JSON list, with no closing tag.

Its template asks for <|tool_call|>, and the model often spells the other tag:

    <tool_call>[{"arguments": {...}, "name": NAME}, ...]
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.format import ChatFormat
from pintpot.chat.formats.json_calls import JsonSyntax

if TYPE_CHECKING:
    from pintpot.chat.grammar_rules import CallGrammar
    from pintpot.chat.trials import Trials

_TAGS = "<tool_call>", "<|tool_call|>"


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    objects = [{"arguments": call.arguments, "name": call.name} for call in calls]
    return f"{text}\n" * bool(text) + _TAGS[0] + json.dumps(objects, ensure_ascii=False)


def _grammar(trials: "Trials") -> "CallGrammar":
    from pintpot.chat.formats.json_grammar import JsonGrammar, Punctuation

    return JsonGrammar(trials, Punctuation(_TAGS, "[", ", ", "]"), name_may_follow=True)


GRANITE = ChatFormat(
    "Granite's list",
    sign=_TAGS[1],
    call_tags=_TAGS,
    syntaxes=(partial(JsonSyntax, _TAGS),),
    grammar=_grammar,
    write_calls=_write_calls,
    always_enforced=True,
    vllm_parsers=("", "granite"),
)
