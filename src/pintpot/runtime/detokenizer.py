"""From the engine's tokens to pieces of text."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pintpot.chat import Tokenizer
from pintpot.chat.formats.base import INLINE_CLOSE, INLINE_OPEN
from pintpot.chat.output.parser import Delta
from pintpot.chat.output.reader import OutputReader
from pintpot.engine import Handle, Token
from pintpot.engine.request import Event, Finish, PromptScores, Reason
from pintpot.runtime.events import Done, Piece, PreparedRequest

_BLOCK_END = f"\n{INLINE_CLOSE}\n\n"

Listener = Callable[[Iterable[Piece | Done], bool], None]
"""Takes the text of one engine event, and whether it is the last, which ends in Done.

It runs on the engine's thread. The iterables are lazy, so that parsing overlaps the next step on
the consumer's thread. Each must be consumed once, in order.
"""


class Detokenizer:
    """Parses lazily, unless the text can end the answer, as a stop string does."""

    def __init__(self, job: PreparedRequest, tokenizer: Tokenizer, listener: Listener) -> None:
        self._reader = OutputReader(job.parser_config, job.stop)
        self._stop_tokens = job.request.stop_tokens
        self._tokenizer = tokenizer
        self._listener = listener
        self._count = 0
        self._reasoning_tokens = 0
        self._inlines = job.reasoning_format in ("none", "deepseek-legacy")
        self._separates = job.reasoning_format != "none"
        self._block_open = False
        self.handle: Handle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, PromptScores):
            self._listener([Piece("", "", None, prompt=event.tokens)], False)
            return
        text: Iterable[Piece | Done]
        text = self._finish(event) if isinstance(event, Finish) else self._read(event)
        if self._reader.may_stop:
            try:
                text = list(text)
            except Exception as error:  # or whoever waits for the last event would wait for ever
                self._listener(_raising(error), True)
                raise
            if self._reader.stopped and self.handle:  # a token can come before `submit` returns
                self.handle.cancel()
        self._listener(text, isinstance(event, Finish))

    def _read(self, token: Token) -> Iterator[Piece]:
        if self._reader.stopped:
            return
        self._count += 1
        thinking = self._reader.parser.thinking
        data = b"" if token.id in self._stop_tokens else self._tokenizer.token_bytes(token.id)
        first, *rest = self._reader.feed(data) or [Delta()]
        self._reasoning_tokens += thinking or self._reader.parser.thinking
        yield self._piece(first, token)
        yield from map(self._piece, rest)

    def _finish(self, finish: Finish) -> Iterator[Piece | Done]:
        reader = self._reader
        yield from map(self._piece, reader.finish(ended=finish.reason == "stop"))
        if self._block_open and not reader.parser.thinking:
            yield Piece(_BLOCK_END, "", None)
        if reader.stopped:
            reason: Reason = "length" if reader.at_limit else "stop"
            finish = replace(finish, reason=reason, generated_tokens=self._count)
        yield Done(finish, reader.stop_string, reader.calls, self._reasoning_tokens)

    def _piece(self, delta: Delta, token: Token | None = None) -> Piece:
        content = self._with_think_block(delta) if self._inlines else delta.content
        return Piece(content, delta.reasoning if self._separates else "", token, delta.calls)

    def _with_think_block(self, delta: Delta) -> str:
        text = delta.reasoning
        if text and not self._block_open:
            text, self._block_open = f"{INLINE_OPEN}\n{text}", True
        if self._block_open and (delta.content or delta.calls):
            text, self._block_open = text + _BLOCK_END, False
        return text + delta.content


def _raising(error: Exception) -> Iterator[Piece]:
    yield from ()
    raise error
