"""From the engine's tokens to pieces of text."""

from collections.abc import Callable
from dataclasses import replace

from pintpot.chat import OutputReader, Tokenizer
from pintpot.engine import Handle
from pintpot.engine.request import Event, Finish
from pintpot.runtime.events import Done, Job, Piece


class Transcriber:
    """Turns the engine's events into text on its own thread, so that a stop string acts at once."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer, emit: Callable[[Piece | Done], None]
    ) -> None:
        self._reader = OutputReader(job.stop, job.thinking)
        self._stop_tokens = job.request.stop_tokens
        self._tokenizer = tokenizer
        self._emit = emit
        self._count = 0
        self.handle: Handle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Finish):
            self._finish(event)
            return
        if not self._reader.stop_string:
            self._count += 1
            data = b"" if event.id in self._stop_tokens else self._tokenizer.token_bytes(event.id)
            delta = self._reader.feed(data)
            self._emit(Piece(delta.content, delta.reasoning, event))
        if self._reader.stop_string and self.handle:  # a token can come before `submit` returns
            self.handle.cancel()

    def _finish(self, finish: Finish) -> None:
        delta = self._reader.feed(b"", final=True)
        if delta.content or delta.reasoning:
            self._emit(Piece(delta.content, delta.reasoning, None))
        if self._reader.stop_string:
            finish = replace(finish, reason="stop", generated_tokens=self._count)
        self._emit(Done(finish, self._reader.stop_string))
