"""Text in, tokens out, and back: the tokenizer, the chat template, and reading the output."""

from pintpot.chat.calls import CallPiece, ToolCall, join_calls, whole_calls
from pintpot.chat.messages import Conversation
from pintpot.chat.output import Output, OutputReader, parse_output
from pintpot.chat.parser import Delta, Reading
from pintpot.chat.template import ChatTemplate, Prompt
from pintpot.chat.tokenizer import Tokenizer

__all__ = [
    "CallPiece",
    "ChatTemplate",
    "Conversation",
    "Delta",
    "Output",
    "OutputReader",
    "Prompt",
    "Reading",
    "Tokenizer",
    "ToolCall",
    "join_calls",
    "parse_output",
    "whole_calls",
]
