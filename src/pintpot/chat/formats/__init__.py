"""Chat formats: how models write reasoning and tool calls. The chat template selects one.

To add a format, write a module here that defines a `ChatFormat`, and list it in `FORMATS`.
`hermes.py` is the shortest example.
"""

from collections.abc import Container

from pintpot.chat.formats.base import ChatFormat
from pintpot.chat.formats.gemma4 import GEMMA4
from pintpot.chat.formats.generic import GENERIC
from pintpot.chat.formats.granite import GRANITE
from pintpot.chat.formats.harmony import HARMONY
from pintpot.chat.formats.hermes import HERMES
from pintpot.chat.formats.qwen import QWEN

# The first whose signature is in the template applies.
FORMATS = (HARMONY, GEMMA4, QWEN, GRANITE, HERMES)

__all__ = [
    "FORMATS",
    "GEMMA4",
    "GENERIC",
    "GRANITE",
    "HARMONY",
    "HERMES",
    "QWEN",
    "ChatFormat",
    "built_in_template",
    "format_of",
]


def format_of(template: str | None) -> ChatFormat:
    return next((each for each in FORMATS if each.signature in (template or "")), GENERIC)


def built_in_template(tokens: Container[str]) -> str:
    """For a file that has no template, by the tags in its vocabulary. Empty if they say nothing."""
    return next((f.turns.template for f in FORMATS if f.turns and f.is_native_to(tokens)), "")
