"""Ollama's answers: one JSON object, or a stream with one on each line."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic

from pintpot.chat import CallPiece, Tokenizer
from pintpot.chat.calls import join_calls
from pintpot.runtime import Done, Piece, PreparedRequest, Progress
from pintpot.server.dialects.common import results
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, to_json
from pintpot.server.progress import prompt_progress
from pintpot.server.serving import Events, ResponseBuilder

NDJSON = "application/x-ndjson"


def to_lines(events: Events) -> bytes:
    text = b"".join(to_json(event) + b"\n" for event in events)
    for character in "\x85\u2028\u2029":  # the official client ends a line at these too
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return text


@dataclass(frozen=True)
class Lines:
    """The shape of a line, which differs between chat and generate."""

    model: str
    is_chat: bool

    def line(self, content: str = "", thinking: str = "", calls: Sequence[CallPiece] = ()) -> Json:
        text: Json = {"thinking": thinking} if thinking else {}
        if not self.is_chat:
            text["response"] = content
        else:
            made = {"tool_calls": list(map(_call, calls))} if calls else {}
            text = {"message": {"role": "assistant", "content": content} | text | made}
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        return {"model": self.model, "created_at": now, **text, "done": False}


class OllamaBuilder(ResponseBuilder):
    def __init__(
        self, lines: Lines, jobs: Sequence[PreparedRequest], tokenizer: Tokenizer, top: int | None
    ) -> None:
        self.jobs = jobs
        self._lines = lines
        self._tokenizer = tokenizer
        self._top = top
        self._began = monotonic()
        self._unsent: list[CallPiece] = []  # a call goes out whole, or not at all

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> Json:
        return (self._text(pieces[0]) or self._lines.line()) | self._ending(dones[0])

    def on_progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        yield self._lines.line() | prompt_progress(progress)

    def on_piece(self, choice: int, piece: Piece) -> Events:
        return filter(None, [self._text([piece])])

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        yield self._lines.line() | self._ending(done)

    def keep_alive(self) -> Iterator[Json]:
        """Clients parse every line, so a comment or a blank one will not do."""
        yield self._lines.line()

    def on_error(self, error_info: ErrorInfo) -> Events:
        return [error_info.for_ollama()]

    def _text(self, pieces: Sequence[Piece]) -> Json | None:
        calls: list[CallPiece] = []
        for call in (call for piece in pieces for call in piece.calls):
            self._unsent.append(call)
            if call.last:
                calls += join_calls(self._unsent)[-1:]
                self._unsent = []
        content = "".join(piece.content for piece in pieces)
        thinking = "".join(piece.reasoning for piece in pieces)
        scores = [] if self._top is None else results.logprobs(pieces, self._tokenizer, self._top)
        if not (content or thinking or calls or scores):
            return None
        return self._lines.line(content, thinking, calls) | ({"logprobs": scores} if scores else {})

    def _ending(self, done: Done) -> Json:
        finish = done.finish
        seconds = {
            "total_duration": self.load_seconds + monotonic() - self._began,
            "load_duration": self.load_seconds,
            "prompt_eval_duration": finish.prompt_seconds,
            "eval_duration": finish.generation_seconds,
        }
        return {
            "done": True,
            "done_reason": finish.reason,
            "prompt_eval_count": finish.prompt_tokens,
            "eval_count": finish.generated_tokens,
            **{name: round(1e9 * each) for name, each in seconds.items()},
            "timings": results.timings(finish),
        }


def _call(call: CallPiece) -> Json:
    """Ollama has the index inside `function`. Open WebUI looks beside it, or merges the calls."""
    function = {"index": call.index, "name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "index": call.index, "function": function}
