"""Granite 3's calls: one tag, then a JSON list, with no closing tag.

Its template asks for <|tool_call|>, and the model often spells the other tag:

    <tool_call>[{"arguments": {...}, "name": NAME}, ...]
"""

import json
import re
from collections.abc import Sequence
from functools import partial

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.base import ChatFormat
from pintpot.chat.formats.json_calls import Delimiters, JsonGrammar, JsonSyntax

_TAGS = "<tool_call>", "<|tool_call|>"
_NAME_FIRST = re.compile(r'[^{]*\{\s*"name"')


def _id_suffix(text: str) -> str:
    """The model varies its tag, and the order of its keys. Clients send back only the id, so that
    notes which it chose: the next prompt then repeats the output, even after a restart."""
    choices = "t" * text.startswith(_TAGS[1]) + "n" * bool(_NAME_FIRST.match(text))
    return f"-{choices}" if choices else ""


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    objects = []
    for call in calls:
        name, arguments = {"name": call.name}, {"arguments": call.arguments}
        objects.append(name | arguments if call.id.endswith(("-n", "-tn")) else arguments | name)
    tag = _TAGS[calls[0].id.endswith(("-t", "-tn"))]
    return f"{text}\n" * bool(text) + tag + json.dumps(objects, ensure_ascii=False)


GRANITE = ChatFormat(
    "Granite's list",
    signature=_TAGS[1],
    call_tags=_TAGS,
    syntaxes=(partial(JsonSyntax, _TAGS, id_suffix=_id_suffix),),
    grammar=partial(
        JsonGrammar, delimiters=Delimiters(_TAGS, "[", ", ", "]"), name_may_follow=True
    ),
    write_calls=_write_calls,
    always_enforced=True,
    vllm_parsers=("", "granite"),
)
