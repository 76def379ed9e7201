"""From the engine's tokens to pieces of text."""

from collections.abc import Callable
from dataclasses import replace

from pintpot.chat import Delta, OutputReader, Tokenizer
from pintpot.chat.parser import THINK_CLOSE, THINK_OPEN
from pintpot.engine import Handle, Token
from pintpot.engine.request import Event, Finish
from pintpot.runtime.events import Done, Job, Piece


class Transcriber:
    """Turns the engine's events into text on its own thread, so that a stop string acts at once."""

    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        reasoning_format: str,
        emit: Callable[[Piece | Done], None],
    ) -> None:
        self._reader = OutputReader(job.reading, job.stop)
        self._stop_tokens = job.request.stop_tokens
        self._tokenizer = tokenizer
        self._emit = emit
        self._count = 0
        self._reasoning_tokens = 0
        self._inlines = reasoning_format in ("none", "deepseek-legacy")
        self._separates = reasoning_format != "none"
        self._block_open = False
        self.handle: Handle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Finish):
            self._finish(event)
            return
        if not self._reader.stopped:
            self._count += 1
            self._reasoning_tokens += self._reader.parser.thinking
            data = b"" if event.id in self._stop_tokens else self._tokenizer.token_bytes(event.id)
            first, *rest = self._reader.feed(data) or [Delta()]
            self._send(first, event)
            for delta in rest:
                self._send(delta)
        if self._reader.stopped and self.handle:  # a token can come before `submit` returns
            self.handle.cancel()

    def _finish(self, finish: Finish) -> None:
        for delta in self._reader.finish(ended=finish.reason == "stop"):
            self._send(delta)
        if self._block_open and not self._reader.parser.thinking:
            self._emit(Piece(f"\n{THINK_CLOSE}\n\n", "", None))
        if self._reader.stopped:
            finish = replace(finish, reason="stop", generated_tokens=self._count)
        reader = self._reader
        self._emit(Done(finish, reader.stop_string, reader.calls, self._reasoning_tokens))

    def _send(self, delta: Delta, token: Token | None = None) -> None:
        content = self._with_think_block(delta) if self._inlines else delta.content
        self._emit(Piece(content, delta.reasoning if self._separates else "", token, delta.calls))

    def _with_think_block(self, delta: Delta) -> str:
        text = delta.reasoning
        if text and not self._block_open:
            text, self._block_open = f"{THINK_OPEN}\n{text}", True
        if self._block_open and (delta.content or delta.calls):
            text, self._block_open = f"{text}\n{THINK_CLOSE}\n\n", False
        return text + delta.content
