"""Several runtimes answer one request, and take turns after every token.

A shared machine's speed wanders by a tenth within seconds, so whole answers in turns cannot show a
difference of a few percent.
"""

import queue
import random
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from benchmarks.compare.engines import BenchError
from pintpot.engine import Finish, Handle
from pintpot.runtime import Done, Piece, Runtime, TextRequest


class Answer(NamedTuple):
    tokens: list[int]
    finish: Finish  # with the seconds of its own turns alone


def answer(runtimes: Sequence[Runtime], request: TextRequest, rng: random.Random) -> list[Answer]:
    """The order is drawn again for each token, so that no place in it favours anyone."""
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(_Runner(each, request))) for each in runtimes]
        while going := [each for each in runners if not each.finish]:
            for runner in rng.sample(going, len(going)):
                runner.take_turn()
        return [each.answer() for each in runners]


class _Runner:
    """Holds the engine's thread after each token. All else that the thread does is timed."""

    def __init__(self, runtime: Runtime, request: TextRequest) -> None:
        self.finish: Finish | None = None
        self._runtime = runtime
        self._job = runtime.prepare(request)
        self._handle: Handle | None = None
        self._events: queue.SimpleQueue[tuple[float, Iterable[Piece | Done]]] = queue.SimpleQueue()
        self._go = threading.Semaphore(0)
        self._closed = False
        self._began = 0.0
        self._tokens: list[int] = []
        self._seconds: list[float] = []  # of each token

    def take_turn(self) -> None:
        if self._handle:
            self._go.release()
        else:
            self._began = time.perf_counter()
            self._handle = self._runtime.submit(self._job, self._hold)
        seconds, events = self._events.get()
        for event in events:
            if isinstance(event, Done):
                self.finish = event.finish
            elif event.token:
                self._tokens.append(event.token.id)
                self._seconds.append(seconds)

    def answer(self) -> Answer:
        assert self.finish
        if self.finish.error:
            raise BenchError(self.finish.error)
        first, *later = self._seconds
        finish = replace(self.finish, prompt_seconds=first, generation_seconds=sum(later))
        return Answer(self._tokens, finish)

    def close(self) -> None:
        """An engine that is still held could not be closed."""
        self._closed = True
        if self._handle:
            self._handle.cancel()
        self._go.release()

    def _hold(self, events: Iterable[Piece | Done], last: bool) -> None:
        self._events.put((time.perf_counter() - self._began, events))
        if not (last or self._closed):
            self._go.acquire()
            self._began = time.perf_counter()
