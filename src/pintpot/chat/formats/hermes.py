"""JSON between tags, one call to a pair, as Hermes, SmolLM3 and Qwen3 write it.

<tool_call>
{"name": NAME, "arguments": {...}}
</tool_call>
"""

import json
from collections.abc import Sequence
from functools import partial

from pintpot.chat.calls import ToolCall
from pintpot.chat.formats.base import ChatFormat
from pintpot.chat.formats.json_calls import CLOSE, Delimiters, JsonGrammar, JsonSyntax

_OPEN = "<tool_call>"
DELIMITERS = Delimiters((_OPEN,), "\n", f"\n{CLOSE}\n{_OPEN}\n", f"\n{CLOSE}")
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


HERMES = ChatFormat(
    "JSON in <tool_call>",
    signature=_OPEN,
    call_tags=(_OPEN,),
    syntaxes=(partial(JsonSyntax, (_OPEN,)),),
    grammar=partial(JsonGrammar, delimiters=DELIMITERS),
    write_calls=_write_calls,
    always_enforced=True,
    tools_prompt=_TOOLS_PROMPT,
    vllm_parsers=("", "hermes"),
)
