"""What a runtime is asked, and what it answers: text in, text out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pintpot.chat import Conversation
from pintpot.engine.request import Finish, Request, Token
from pintpot.errors import PintpotError


@dataclass(frozen=True)
class TextRequest:
    """What every way in asks for, whatever its dialect."""

    prompt: Conversation | str | Sequence[int | str]  # the last two skip the chat template
    sampling: Mapping[str, Any] = field(default_factory=dict)  # only what the caller chose
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False  # bans the end tokens, as in llama-server
    top_logprobs: int = 0
    use_cache: bool = True


@dataclass(frozen=True)
class Job:
    """A request, tokenized and with every default filled in."""

    request: Request
    stop: Sequence[str]
    thinking: bool


@dataclass(frozen=True)
class Piece:
    """The text that one token adds, which may be none. `str()` gives its content."""

    content: str
    reasoning: str
    token: Token | None  # None for text that was held back until the end

    def __str__(self) -> str:
        return self.content


@dataclass(frozen=True)
class Done:
    """A job's last event."""

    finish: Finish
    stop_string: str | None = None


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
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int

    @classmethod
    def of(cls, pieces: Sequence[Piece], done: Done) -> "Answer":
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [piece.token.id for piece in pieces if piece.token],
            "length" if done.finish.reason == "length" else "stop",
            done.finish.prompt_tokens,
            done.finish.cached_tokens,
        )

    def __str__(self) -> str:
        return self.content
