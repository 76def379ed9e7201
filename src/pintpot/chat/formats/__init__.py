"""Chat formats: how models write reasoning and tool calls. The chat template selects one.

To add a format, write a module here that defines a `ChatFormat`, and list it in `FORMATS`.
`hermes.py` is the shortest example.
"""

from pintpot.chat.formats.base import ChatFormat
from pintpot.chat.formats.generic import GENERIC
from pintpot.chat.formats.granite import GRANITE
from pintpot.chat.formats.hermes import HERMES
from pintpot.chat.formats.qwen import QWEN

FORMATS = (QWEN, GRANITE, HERMES)  # the first whose signature is in the template applies

__all__ = ["FORMATS", "GENERIC", "GRANITE", "HERMES", "QWEN", "ChatFormat", "format_of"]


def format_of(template: str | None) -> ChatFormat:
    return next((each for each in FORMATS if each.signature in (template or "")), GENERIC)
