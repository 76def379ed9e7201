"""Text in, tokens out, and back: the tokenizer, the chat template, and reading the output."""

from pintpot.chat.calls import CallPiece, ToolCall, join_calls, whole_calls
from pintpot.chat.messages import Conversation
from pintpot.chat.output import Output, OutputReader, parse_output
from pintpot.chat.parser import Delta, ParserConfig
from pintpot.chat.template.template import ChatTemplate, Prompt
from pintpot.chat.tokenizer.tokenizer import Tokenizer

__all__ = [
    "CallPiece",
    "ChatTemplate",
    "Conversation",
    "Delta",
    "Output",
    "OutputReader",
    "ParserConfig",
    "Prompt",
    "Tokenizer",
    "ToolCall",
    "join_calls",
    "parse_output",
    "whole_calls",
]
