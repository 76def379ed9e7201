"""Carries a request's jobs from the engine's thread to its client, whole or as a stream."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from pintpot.engine import Handle
from pintpot.runtime import Done, Piece, PreparedRequest, Runtime
from pintpot.server.http import report
from pintpot.server.http.access import Access
from pintpot.server.http.event_queue import EventQueue
from pintpot.server.http.failures import Failure
from pintpot.server.http.wire import Json, json_response, to_events

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_STOPPING = Failure(503, "pintpot stopped before the answer was complete.")
_HUNG_UP = Failure(499, "The client hung up.")  # nginx's status; only the log and metrics see it

Events = Iterable[Json | bytes]
_Text = Iterable[Piece | Done]
_Message = tuple[int, _Text] | Failure  # the number is the choice


class Reply(ABC):
    """One dialect's wording of one answer, which has a choice for each of its jobs."""

    jobs: Sequence[PreparedRequest]

    @abstractmethod
    def whole(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object: ...

    def opening(self) -> Events:
        return ()

    @abstractmethod
    def piece(self, choice: int, piece: Piece) -> Events: ...

    @abstractmethod
    def done(self, choice: int, done: Done) -> Events: ...

    def closing(self, dones: Sequence[Done]) -> Events:
        """After every choice is done."""
        return ()

    def keep_alive(self) -> Events:
        return [b": keep-alive\n\n"]

    def failed(self, failure: Failure) -> Events:
        """The stream's last events, in place of the rest."""
        return [failure.for_openai()]


class Service:
    """What the routes share: the runtime, the user's options, and the exchanges under way."""

    def __init__(
        self,
        runtime: Runtime,
        keep_alive_seconds: float = KEEP_ALIVE_SECONDS,
        *,
        access: Access | None = None,
        max_tokens: int | None = None,
        page: bool = True,
    ) -> None:
        self.runtime = runtime
        self.keep_alive_seconds = keep_alive_seconds
        self.access = access or Access()
        self.max_tokens = max_tokens  # whatever a request asks for
        self.page = page
        self.exchanges: set[Exchange] = set()
        self.stopping = False

    async def answer(self, prepare: Callable[["Service"], Reply], stream: bool) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        loop = asyncio.get_running_loop()
        return await run_in_threadpool(lambda: Exchange(self, loop, prepare(self), stream))

    def stop(self) -> None:
        self.stopping = True
        for exchange in self.exchanges:
            exchange.abandon(_STOPPING)


class Exchange(Response):
    """Submits its jobs when made, and cancels them if the client hangs up."""

    def __init__(
        self, service: Service, loop: asyncio.AbstractEventLoop, reply: Reply, stream: bool
    ) -> None:
        super().__init__()
        self._service = service
        self._reply = reply
        self._stream = stream
        self._texts: list[list[_Text]] = [[] for _ in reply.jobs]  # of an answer sent whole
        self._dones: dict[int, Done] = {}
        self._events: EventQueue[_Message | None] = EventQueue(
            loop
        )  # None: the keep-alive timer's tick
        self._handles: list[Handle] = []
        try:
            for choice, job in enumerate(reply.jobs):
                self._handles.append(service.runtime.submit(job, partial(self._on_text, choice)))
        except BaseException:
            self._cancel()
            raise

    def abandon(self, why: Failure) -> None:
        """End now, without waiting for the engine to finish its step or the client to read."""
        self._events.put(why)
        self._cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.exchanges.add(self)
        if self._service.stopping:
            self.abandon(_STOPPING)
        chores = [asyncio.create_task(self._watch(receive))]
        try:
            if self._stream:
                chores.append(asyncio.create_task(self._tick()))
                await self._send_events(send)
            else:
                await (await self._whole(Request(scope)))(scope, receive, send)
        finally:
            self._cancel()
            self._service.exchanges.discard(self)
            for chore in chores:
                chore.cancel()

    def _cancel(self) -> None:
        while self._handles:  # they lead back here, and a cycle would keep the prompt in memory
            self._handles.pop().cancel()

    def _on_text(self, choice: int, text: _Text, last: bool) -> None:
        if self._stream:
            self._events.put((choice, text), urgent=last)
            return
        self._texts[choice].append(text)  # waking the loop would take a core from the kernels
        if last:
            self._events.put((choice, chain.from_iterable(self._texts[choice])))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abandon(_HUNG_UP)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._service.keep_alive_seconds)
            self._events.put(None)

    def _all_done(self, choice: int, done: Done) -> list[Done] | None:
        """Note this one. Once it is the last, give them all in order."""
        log.info("%s", report.summary(done.finish))
        self._dones[choice] = done
        if len(self._dones) < len(self._texts):
            return None
        return [self._dones[choice] for choice in sorted(self._dones)]

    async def _whole(self, request: Request) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._texts]

        def read(choice: int, text: _Text) -> Response | None:
            *said, done = text
            assert isinstance(done, Done)
            if failure := Failure.ending(done):
                return failure.response(request)
            pieces[choice] = [piece for piece in said if isinstance(piece, Piece)]
            dones = self._all_done(choice, done)
            return json_response(self._reply.whole(pieces, dones)) if dones else None

        while True:
            for message in filter(None, await self._events.take()):
                if isinstance(message, Failure):
                    return message.response(request)
                if response := await run_in_threadpool(read, *message):
                    return response

    async def _send_events(self, send: Send) -> None:
        async def write(events: Events, more: bool = True) -> bool:
            if (data := to_events(events)) or not more:
                await send({"type": "http.response.body", "body": data, "more_body": more})
            return bool(data)

        reply, silent, flowing = self._reply, True, False
        headers = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(reply.opening())
        while True:
            messages = await self._events.take(linger=flowing)
            try:
                events, ended = self._word([each for each in messages if each])
            except Exception as error:  # the status has gone, so only the stream can say it
                log.exception("an answer could not be put into words")
                events, ended = reply.failed(Failure.of(error)), True
            silent &= not await write(events, more=not ended)
            if ended:
                return
            flowing = any(messages)
            if None in messages:
                if silent:
                    await write(reply.keep_alive())
                silent = True

    def _word(self, messages: Iterable[_Message]) -> tuple[Events, bool]:
        """Their events, and whether those end the stream."""
        reply = self._reply
        events: list[Json | bytes] = []
        for message in messages:
            if isinstance(message, Failure):
                return [*events, *reply.failed(message)], True
            choice, text = message
            for event in text:
                if isinstance(event, Piece):
                    events += reply.piece(choice, event)
                    continue
                if failure := Failure.ending(event):
                    return [*events, *reply.failed(failure)], True
                events += reply.done(choice, event)
                if dones := self._all_done(choice, event):
                    return [*events, *reply.closing(dones)], True
        return events, False
