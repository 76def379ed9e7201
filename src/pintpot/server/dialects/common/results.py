"""What several dialects put in a response: content parts, timings and log-probabilities."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pintpot.chat import CallPiece, Tokenizer
from pintpot.engine.request import DraftCounts, Finish, Token
from pintpot.runtime import Piece
from pintpot.server.http.json_io import Json

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class AnswerPart(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str
    call: CallPiece | None = None


def parts(pieces: Iterable[Piece]) -> Iterator[AnswerPart]:
    """The answer's parts in the model's order, for dialects whose answers are lists of blocks."""
    for piece in pieces:
        if piece.reasoning:
            yield AnswerPart("reasoning", piece.reasoning)
        if piece.content:
            yield AnswerPart("content", piece.content)
        yield from (AnswerPart("call", call.arguments, call) for call in piece.calls)


def timings(finish: Finish) -> Json:
    """llama-server's block. The first token comes with the prompt, so is not in the decode rate."""
    read = finish.prompt_tokens - finish.cached_tokens
    decoded = max(finish.generated_tokens - 1, 0)
    drafts = sum(finish.drafts.values(), DraftCounts())
    speculation = {"draft_n": drafts.drafted, "draft_n_accepted": drafts.accepted}
    return {
        "cache_n": finish.cached_tokens,
        "prompt_n": read,
        **_speed("prompt", read, finish.prompt_seconds),
        "predicted_n": finish.generated_tokens,
        **_speed("predicted", decoded, finish.generation_seconds),
        **(speculation if drafts.drafted else {}),
    }


def _speed(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def engine_top_logprobs(top: int | None) -> int:
    """What to ask the engine for. `top` is the request's top_logprobs, or None for no logprobs."""
    return 0 if top is None else max(top, 1)  # to the engine, 0 means no logprobs


def logprobs(pieces: Iterable[Piece], tokenizer: Tokenizer, top: int) -> list[Json]:
    """For each token, its log-probability and those of the `top` likeliest."""

    def describe(token: int, logprob: float | None) -> Json:
        data = tokenizer.token_bytes(token, special=True)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": None if logprob is None else max(_IMPOSSIBLE, logprob),
        }

    def scored(piece: Piece) -> Iterable[Token]:
        token = piece.token
        return [token] if token and token.logprob is not None else piece.prompt

    return [
        describe(token.id, token.logprob)
        | {"top_logprobs": [describe(*each) for each in token.top[:top]]}
        for piece in pieces
        for token in scored(piece)
    ]
