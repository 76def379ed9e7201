"""The parts and figures that more than one dialect reports."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pintpot.chat import CallPiece, Tokenizer
from pintpot.engine.request import DraftCounts, Finish, Token
from pintpot.runtime import Piece
from pintpot.server.http.wire import Json

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class AnswerPart(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str
    call: CallPiece | None = None


def parts(pieces: Iterable[Piece]) -> Iterator[AnswerPart]:
    """In the model's order, for the dialects whose answers are lists of blocks."""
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


def summary(finish: Finish) -> str:
    """For the log."""
    text = f"answered with {finish.generated_tokens} tokens"
    if speed := timings(finish)["predicted_per_second"]:
        text += f", {speed:.1f} a second"
    for source, drafts in finish.drafts.items():
        if drafts.drafted:
            share = drafts.accepted / drafts.drafted
            text += (
                f"; {drafts.accepted} of {drafts.drafted} {source} drafts accepted ({share:.0%})"
            )
    return text


def _speed(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def rivals_needed(top: int | None) -> int:
    """`top` rivals are listed beside each log-probability, and None reports none at all."""
    return 0 if top is None else max(top, 1)  # to the engine, 0 means none at all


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
        | {"top_logprobs": [describe(*rival) for rival in token.top[:top]]}
        for piece in pieces
        for token in scored(piece)
    ]
