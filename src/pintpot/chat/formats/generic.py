"""For a template of no known format: calls are asked for as JSON, which any model can write.

Qwen's XML is read too, since its models write that whatever their template says.
"""

from dataclasses import replace
from functools import partial

from pintpot.chat.formats.hermes import DELIMITERS, HERMES
from pintpot.chat.formats.json_calls import JsonGrammar
from pintpot.chat.formats.qwen import QWEN, XmlSyntax

GENERIC = replace(
    HERMES,
    name="generic JSON",
    call_tags=QWEN.call_tags,
    syntaxes=(*HERMES.syntaxes, XmlSyntax),
    grammar=partial(JsonGrammar, delimiters=DELIMITERS, other_start="<function="),
    vllm_parsers=("", ""),
)
