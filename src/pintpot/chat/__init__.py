"""Messages to tokens (`template/`, `tokenizer/`), and generated tokens back (`output/`)."""

from pintpot.chat.calls import CallPiece, ToolCall, join_calls, whole_calls
from pintpot.chat.messages import Conversation
from pintpot.chat.output.parser import Delta, ParserConfig
from pintpot.chat.output.reader import Output, OutputReader, parse_output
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
