"""For a template of no known format: calls are asked for as JSON, which any model can write.

Qwen's XML is read too, since its models write that whatever their template says.
"""

from dataclasses import replace
from functools import partial

from pintpot.chat.formats import hermes
from pintpot.chat.formats.qwen import QWEN, XmlSyntax

GENERIC = replace(
    hermes.HERMES,
    name="generic JSON",
    call_tags=QWEN.call_tags,
    syntaxes=(*hermes.HERMES.syntaxes, XmlSyntax),
    grammar=partial(hermes.grammar, other_start="<function="),
    vllm_parsers=("", ""),
)
