"""An Anthropic Messages response, whole or as a stream of content blocks."""

import json
import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby

from pintpot.chat.calls import join_calls
from pintpot.engine.request import Finish
from pintpot.runtime import Done, Piece, PreparedRequest, Progress
from pintpot.server.dialects.common import results
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json
from pintpot.server.progress import prompt_progress
from pintpot.server.serving import Events, ResponseBuilder

_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty
PINGS_IN_A_ROW = 24  # two minutes, so that a usual answer never has an empty block
_DELTAS = {  # for each type of block, its delta's type and field
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesBuilder(ResponseBuilder):
    def __init__(self, model: str, jobs: Sequence[PreparedRequest]) -> None:
        self.jobs = jobs
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._index = -1
        self._open: str | None = None  # the type of the block that is being streamed
        self._pings = 0  # since the last delta

    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> Json:
        (done,) = dones
        content = []
        for kind, group in groupby(results.parts(pieces[0]), key=lambda part: part.kind):
            parts = list(group)
            text = "".join(part.text for part in parts)
            if kind == "reasoning":
                content.append({"type": "thinking", "thinking": text, "signature": _SIGNATURE})
            elif kind == "content":
                content.append({"type": "text", "text": text})
            content += [
                {"type": "tool_use", "id": call.id, "name": call.name}
                | {"input": json.loads(call.arguments)}
                for call in join_calls(part.call for part in parts if part.call)
                if call.last  # half a call cannot be an object, and must not look whole
            ]
        return self._head | {"content": content} | self._ending(done) | _stats(done.finish)

    def on_start(self) -> Iterator[Json]:
        # How much is reused is not known yet. The sum is right, and message_delta splits it.
        usage = _usage(len(self.jobs[0].request.prompt))
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | rest}

    def on_progress(self, choice: int, progress: Progress) -> Iterator[Json]:
        yield {"type": "ping"} | prompt_progress(progress)

    def on_piece(self, choice: int, piece: Piece) -> Iterator[Json]:
        for part in results.parts([piece]):
            if call := part.call:
                if call.first:
                    yield from self._start("tool_use", id=call.id, name=call.name, input={})
                if call.arguments:
                    yield self._delta(call.arguments)
                if call.last:
                    yield from self._stop()
            else:
                yield from self._enter("thinking" if part.kind == "reasoning" else "text")
                yield self._delta(part.text)

    def on_done(self, choice: int, done: Done) -> Iterator[Json]:
        # A client may run a call as soon as its block stops, so half a call gets no stop.
        if self._open != "tool_use":
            yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending(done)} | _stats(done.finish)
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        """Claude Code hangs up after ten minutes of pings alone. An empty delta satisfies it."""
        if self._pings < PINGS_IN_A_ROW:
            self._pings += 1
            yield {"type": "ping"}
            return
        if not self._open:  # the block that most likely comes next
            thinks = self._index < 0 and self.jobs[0].parser_config.thinking
            yield from self._enter("thinking" if thinks else "text")
        yield self._delta("")

    def on_error(self, error_info: ErrorInfo) -> Events:
        return [error_info.for_anthropic()]

    def _start(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self._stop()
        self._index += 1
        self._open = kind
        block = {"type": kind, **fields}
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _enter(self, kind: str) -> Iterator[Json]:
        """Start a block of thinking or text, unless one is open."""
        if self._open != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._start(kind, **{kind: ""}, **signature)

    def _delta(self, text: str) -> Json:
        assert self._open
        self._pings = 0
        kind, field = _DELTAS[self._open]
        return self._in_block({"type": kind, field: text})

    def _in_block(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._in_block({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _ending(self, done: Done) -> Json:
        if done.reason == "length":  # the engine lowers the limit to what the context leaves
            hit_max_tokens = done.finish.generated_tokens == self.jobs[0].request.max_tokens
            reason = "max_tokens" if hit_max_tokens else "model_context_window_exceeded"
        elif done.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if done.stop_string else "end_turn"
        stop = done.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> Json:
    """Unlike OpenAI's, this count of the input leaves out what was reused."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }


def _stats(finish: Finish) -> Json:
    usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.generated_tokens)
    return {"usage": usage, "timings": results.timings(finish)}
