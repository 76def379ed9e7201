"""Carries one job from the engine's thread to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from pintpot.engine.request import Finish
from pintpot.runtime import Done, GenerationError, Job, Piece, Runtime
from pintpot.server.wire import Json, error_body, json_response, to_json

KEEP_ALIVE_SECONDS = 5.0

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_ABANDONED = Done(Finish("cancelled", 0, 0, 0, 0.0, 0.0))


class Reply(Protocol):
    """One dialect's wording of one answer. In a stream, a string is sent as it is."""

    def whole(self, pieces: Sequence[Piece], done: Done) -> Json: ...
    def opening(self) -> Iterable[Json]: ...
    def piece(self, piece: Piece) -> Iterable[Json]: ...
    def closing(self, done: Done) -> Iterable[Json | str]: ...


class Service:
    """What the routes share: the runtime, and the exchanges under way."""

    def __init__(self, runtime: Runtime, keep_alive_seconds: float = KEEP_ALIVE_SECONDS) -> None:
        self.runtime = runtime
        self.keep_alive_seconds = keep_alive_seconds
        self.exchanges: set[Exchange] = set()

    async def answer(self, prepare: Callable[[], tuple[Job, Reply]], stream: bool) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        loop = asyncio.get_running_loop()
        return await run_in_threadpool(lambda: Exchange(self, loop, *prepare(), stream))

    def abandon_all(self) -> None:
        for exchange in self.exchanges:
            exchange.abandon()


class Exchange(Response):
    """Submits its job when made, and cancels it if the client hangs up."""

    def __init__(
        self,
        service: Service,
        loop: asyncio.AbstractEventLoop,
        job: Job,
        reply: Reply,
        stream: bool,
    ) -> None:
        super().__init__()
        self._service = service
        self._loop = loop
        self._reply = reply
        self._stream = stream
        self._pieces: list[Piece] = []
        self._events: asyncio.Queue[Piece | Done | None] = asyncio.Queue()  # None is a keep-alive
        self._handle = service.runtime.submit(job, self._on_event)

    def abandon(self) -> None:
        """End now, without waiting for the engine to finish its step."""
        self._events.put_nowait(_ABANDONED)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.exchanges.add(self)
        chores = [asyncio.create_task(self._watch(receive))]
        try:
            if self._stream:
                chores.append(asyncio.create_task(self._keep_alive()))
                await self._send_events(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            self._handle.cancel()
            self._service.exchanges.discard(self)
            for chore in chores:
                chore.cancel()

    def _on_event(self, event: Piece | Done) -> None:
        if isinstance(event, Piece) and not self._stream:
            self._pieces.append(event)  # waking the loop would take a core from the kernels
            return
        with suppress(RuntimeError):  # the loop closes before the engine does
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abandon()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._service.keep_alive_seconds)
            self._events.put_nowait(None)

    async def _whole(self) -> Response:
        done = await self._events.get()
        assert isinstance(done, Done)
        if failure := _failure(done):
            return json_response(*failure)
        return await run_in_threadpool(lambda: json_response(self._reply.whole(self._pieces, done)))

    async def _send_events(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(_frame(self._reply.opening()))
        silent = True
        while not isinstance(event := await self._events.get(), Done):
            if event is None:
                if silent:
                    await write(b": keep-alive\n\n")
                silent = True
            elif data := _frame(self._reply.piece(event)):
                await write(data)
                silent = False
        failure = _failure(event)
        await write(_frame([failure[0]] if failure else self._reply.closing(event)), more=False)


def _failure(done: Done) -> tuple[Json, int] | None:
    status = {"error": 500, "cancelled": 503}.get(done.finish.reason)
    return (error_body(str(GenerationError(done.finish)), status), status) if status else None


def _frame(events: Iterable[Json | str]) -> bytes:
    payloads = (event.encode() if isinstance(event, str) else to_json(event) for event in events)
    return b"".join(b"data: %b\n\n" % payload for payload in payloads)
