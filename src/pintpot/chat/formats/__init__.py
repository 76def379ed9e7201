"""The ways that models write reasoning and tool calls. The chat template says which applies."""

from pintpot.chat.formats.format import ChatFormat
from pintpot.chat.formats.generic import GENERIC
from pintpot.chat.formats.granite import GRANITE
from pintpot.chat.formats.hermes import HERMES
from pintpot.chat.formats.qwen import QWEN

FORMATS = (QWEN, GRANITE, HERMES)  # the first whose sign a template holds

__all__ = ["FORMATS", "GENERIC", "GRANITE", "HERMES", "QWEN", "ChatFormat", "format_of"]


def format_of(template: str | None) -> ChatFormat:
    return next((each for each in FORMATS if each.sign in (template or "")), GENERIC)
