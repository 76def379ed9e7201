"""Text in, tokens out, and back: the tokenizer, the chat template, and reading the output."""

from pintpot.chat.defaults import recommended_sampling
from pintpot.chat.messages import Conversation
from pintpot.chat.output import Delta, OutputReader
from pintpot.chat.template import ChatTemplate, Prompt
from pintpot.chat.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Conversation",
    "Delta",
    "OutputReader",
    "Prompt",
    "Tokenizer",
    "recommended_sampling",
]
