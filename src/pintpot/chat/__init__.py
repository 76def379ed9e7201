"""Messages to tokens (`template/`, `tokenizer/`), and generated tokens back (`output/`)."""

from pintpot.chat.calls import CallPiece, ToolCall
from pintpot.chat.messages import Conversation
from pintpot.chat.output.reader import parse_output
from pintpot.chat.template.template import ChatTemplate
from pintpot.chat.tokenizer.tokenizer import Tokenizer

__all__ = ["CallPiece", "ChatTemplate", "Conversation", "Tokenizer", "ToolCall", "parse_output"]
