"""A runtime's requests, and the events and results that it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pintpot.chat import CallPiece, Conversation, ToolCall
from pintpot.chat.calls import whole_calls
from pintpot.chat.guided.guide import GuideConfig
from pintpot.chat.output.line_limits import LineLimits
from pintpot.chat.output.parser import ParserConfig
from pintpot.engine.request import Finish, Reason, Request, Token
from pintpot.errors import PintpotError


@dataclass(frozen=True)
class TextRequest:
    """The one request that every API dialect, `LLM` and `pintpot run` translate to."""

    prompt: Conversation | str | Sequence[int | str]  # the last two skip the chat template
    sampling: Mapping[str, Any] = field(default_factory=dict)  # only what the caller chose
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False  # bans the end tokens, as in llama-server
    top_logprobs: int = 0
    use_cache: bool = True
    json_schema: Mapping[str, Any] | None = None  # the answer is JSON that fits this
    grammar: str = ""  # or text that fits this, in GBNF or Lark
    reasoning_format: str | None = None  # in place of the setting
    scores_prompt: bool = False  # gives the log-probabilities of the prompt's tokens too
    line_limits: LineLimits | None = None  # for a prompt that skips the template


@dataclass(frozen=True)
class PreparedRequest:
    """A request, tokenized and with every default filled in. It can be submitted many times."""

    request: Request
    stop: Sequence[str]
    parser_config: ParserConfig
    guide_config: GuideConfig
    reasoning_format: str


@dataclass(frozen=True)
class Piece:
    """What one token adds, which may be nothing. `str()` gives its content.

    In the output, its reasoning comes first, then its content, then its calls.
    """

    content: str
    reasoning: str
    token: Token | None  # None for text that was held back
    calls: tuple[CallPiece, ...] = ()
    prompt: Sequence[Token] = ()  # if it was scored: in a piece of its own, before all others

    def __str__(self) -> str:
        return self.content


@dataclass(frozen=True)
class Done:
    """A request's last event."""

    finish: Finish
    stop_string: str | None = None
    calls: int = 0  # complete ones
    reasoning_tokens: int = 0  # of those generated

    @property
    def reason(self) -> Reason | Literal["tool_calls"]:
        return "tool_calls" if self.calls and self.finish.reason == "stop" else self.finish.reason


class GenerationError(PintpotError):
    """The engine failed or was closed before the answer was complete."""

    def __init__(self, finish: Finish) -> None:
        super().__init__(finish.error or "pintpot stopped before the answer was complete.")


@dataclass(frozen=True)
class Answer:
    """A whole answer. `str()` gives its content."""

    content: str
    reasoning: str
    tokens: list[int]  # those generated, with the end token if there was one
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    calls: list[ToolCall] = field(default_factory=list)  # one that was cut short is left out

    @classmethod
    def of(cls, pieces: Sequence[Piece], done: Done) -> "Answer":
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [piece.token.id for piece in pieces if piece.token],
            done.reason if done.reason in ("length", "tool_calls") else "stop",
            done.finish.prompt_tokens,
            done.finish.cached_tokens,
            whole_calls(call for piece in pieces for call in piece.calls),
        )

    def __str__(self) -> str:
        return self.content
