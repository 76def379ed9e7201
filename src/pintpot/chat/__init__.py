"""Text in, tokens out, and back: the tokenizer, the chat template, and reading the output."""

from pintpot.chat.calls import CallPiece, ToolCall, join_calls, whole_calls
from pintpot.chat.defaults import recommended_sampling
from pintpot.chat.messages import Conversation
from pintpot.chat.output import Delta, OutputReader
from pintpot.chat.template import ChatTemplate, Prompt
from pintpot.chat.tokenizer import Tokenizer

__all__ = [
    "CallPiece",
    "ChatTemplate",
    "Conversation",
    "Delta",
    "OutputReader",
    "Prompt",
    "Tokenizer",
    "ToolCall",
    "join_calls",
    "recommended_sampling",
    "whole_calls",
]
