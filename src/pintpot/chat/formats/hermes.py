"""JSON between tags, one call to a pair, as Hermes began it and SmolLM3 and Qwen3 write it.

<tool_call>
{"name": NAME, "arguments": {...}}
</tool_call>
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.format import ChatFormat
from pintpot.chat.formats.json_calls import CLOSE, JsonSyntax

if TYPE_CHECKING:
    from pintpot.chat.grammar.precheck import Trials
    from pintpot.chat.grammar.rules import CallGrammar

_OPEN = "<tool_call>"
_TOOLS_PROMPT = f"""You can use these tools:
{{tools}}

To use one, write this, and then stop. Its result comes in the next message.
{_OPEN}
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
{CLOSE}"""


def _write_calls(text: str, calls: Sequence[ToolCall]) -> str:
    objects = ({"name": call.name, "arguments": call.arguments} for call in calls)
    written = [f"{_OPEN}\n{json.dumps(each, ensure_ascii=False)}\n{CLOSE}" for each in objects]
    return "\n".join([text] * bool(text) + written)


def grammar(trials: "Trials", other_start: str = "") -> "CallGrammar":
    from pintpot.chat.formats.json_grammar import JsonGrammar, Punctuation

    marks = Punctuation((_OPEN,), "\n", f"\n{CLOSE}\n{_OPEN}\n", f"\n{CLOSE}")
    return JsonGrammar(trials, marks, other_start=other_start)


HERMES = ChatFormat(
    "JSON in <tool_call>",
    sign=_OPEN,
    call_tags=(_OPEN,),
    syntaxes=(partial(JsonSyntax, (_OPEN,)),),
    grammar=grammar,
    write_calls=_write_calls,
    always_enforced=True,
    tools_prompt=_TOOLS_PROMPT,
    vllm_parsers=("", "hermes"),
)
