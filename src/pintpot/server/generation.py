"""Waits for a request's model, runs the request, and sends its response, whole or as a stream."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from pintpot.engine import Handle
from pintpot.runtime import Done, Piece, Progress, Runtime
from pintpot.runtime.switcher import Lease
from pintpot.server.http.errors import EXPECTED, ErrorInfo
from pintpot.server.http.event_queue import EventQueue
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.serving import (
    STREAM_HEADERS,
    Events,
    GenerationBody,
    ResponseBuilder,
    ServerState,
    granted,
)

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.25

_DISCONNECTED = ErrorInfo(499, "The client hung up.")  # as nginx logs it; no client sees it

_Text = Iterable[Piece | Done]
_Message = tuple[int, _Text | Progress] | ErrorInfo  # the number is the choice


class GenerationResponse(Response):
    """Cancels its jobs if the client hangs up.

    Whatever is wrong with the request is raised before any header is sent, unless it is a stream
    that had to be kept alive while it waited for its model.
    """

    _builder: ResponseBuilder

    def __init__(self, state: ServerState, body: GenerationBody) -> None:
        super().__init__()
        self._state = state
        self._body = body
        self._texts: list[list[_Text]] = []  # of an answer sent whole
        self._dones: dict[int, Done] = {}
        # None is the keep-alive timer's tick.
        self._events = EventQueue[_Message | None](asyncio.get_running_loop())
        self._lease: Lease | None = None
        self._handles: list[Handle] = []
        self._running: set[int] = set()
        self._reported: dict[int, int] = {}  # the prompt tokens of each choice, as last sent
        self._aborted: ErrorInfo | None = None
        self._began = False  # whether the stream's headers have gone

    def abort(self, why: ErrorInfo) -> None:
        """End now, without waiting for the engine to finish its step or the client to read."""
        self._aborted = self._aborted or why
        self._events.put(why)
        self._cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._state.in_flight.add(self.abort)
        tasks = [asyncio.create_task(self._abort_on_disconnect(receive))]
        try:
            if refusal := await self._start_or_refuse(send):
                if self._began or (self._body.stream and self._body.streams_error(refusal)):
                    await self._write(send, self._body.on_early_error(refusal), more=False)
                else:
                    await refusal.response(Request(scope))(scope, receive, send)
            elif self._body.stream:
                tasks.append(asyncio.create_task(self._tick()))
                if self._body.return_progress:
                    tasks.append(asyncio.create_task(self._watch_progress()))
                await self._send_events(send)
            else:
                await (await self._full_response(Request(scope)))(scope, receive, send)
        finally:
            self._cancel()
            self._state.in_flight.discard(self.abort)
            for task in tasks:
                task.cancel()

    async def _start(self, send: Send) -> None:
        state, body, began = self._state, self._body, time.monotonic()
        self._lease = lease = state.models.acquire(await state.find(body.model), body.keep_alive)
        try:
            if self._aborted:
                return
            while body.stream and not await self._is_settled(lease):
                await self._write(send, body.while_waiting())
            runtime = await granted(lease)
            await run_in_threadpool(self._submit, runtime, time.monotonic() - began)
        except BaseException:
            self._cancel()
            raise

    async def _start_or_refuse(self, send: Send) -> ErrorInfo | None:
        try:
            await self._start(send)
        except Exception as error:
            if not (self._aborted or isinstance(error, EXPECTED)):
                log.exception("a request could not be started")
            return self._aborted or ErrorInfo.of(error)
        return self._aborted

    async def _is_settled(self, lease: Lease) -> bool:
        """Waits for the lease, but only until a keep-alive is due."""
        if not lease.runtime.done():
            with suppress(Exception):  # `granted` raises it again
                waiting = asyncio.wrap_future(lease.runtime)
                await asyncio.wait_for(waiting, self._state.keep_alive_seconds)
        return lease.runtime.done()

    def _submit(self, runtime: Runtime, load_seconds: float) -> None:
        self._builder = builder = self._body.prepare(self._state.with_runtime(runtime))
        builder.load_seconds = load_seconds
        self._texts = [[] for _ in builder.jobs]
        self._running = set(range(len(builder.jobs)))
        for choice, job in enumerate(builder.jobs):
            if not self._aborted:
                self._handles.append(runtime.submit(job, partial(self._on_text, choice)))

    def _cancel(self) -> None:
        while self._handles:  # they lead back here, and a cycle would keep the prompt in memory
            self._handles.pop().cancel()
        if self._lease:
            self._lease.release()

    def _on_text(self, choice: int, text: _Text, last: bool) -> None:
        if last:
            self._running.discard(choice)
            if self._lease and not self._running:  # a client that reads slowly holds no model
                self._lease.release()
        if self._body.stream:
            self._events.put((choice, text), urgent=last)
            return
        self._texts[choice].append(text)  # waking the loop would take a core from the kernels
        if last:
            self._events.put((choice, chain.from_iterable(self._texts[choice])))

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abort(_DISCONNECTED)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._state.keep_alive_seconds)
            self._events.put(None)

    async def _watch_progress(self) -> None:
        reading = dict(enumerate(self._handles))
        while reading:
            for choice, handle in list(reading.items()):
                if progress := handle.progress():
                    self._events.put((choice, progress))
                    if not progress.reading:
                        del reading[choice]
            await asyncio.sleep(PROGRESS_SECONDS)

    def _all_done(self, choice: int, done: Done) -> list[Done] | None:
        """Records that a choice is done. After the last, returns them all in order."""
        self._dones[choice] = done
        if len(self._dones) < len(self._texts):
            return None
        return [self._dones[choice] for choice in sorted(self._dones)]

    async def _full_response(self, request: Request) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._texts]

        def read(choice: int, text: _Text | Progress) -> Response | None:
            assert not isinstance(text, Progress)
            *before, done = text
            assert isinstance(done, Done)
            if error_info := ErrorInfo.of_done(done):
                return error_info.response(request)
            pieces[choice] = [piece for piece in before if isinstance(piece, Piece)]
            dones = self._all_done(choice, done)
            return json_response(self._builder.full_body(pieces, dones)) if dones else None

        while True:
            for message in filter(None, await self._events.take()):
                if isinstance(message, ErrorInfo):
                    return message.response(request)
                if response := await run_in_threadpool(read, *message):
                    return response

    async def _write(self, send: Send, events: Events, more: bool = True) -> bool:
        if not self._began:
            self._began = True
            named = STREAM_HEADERS | {"content-type": self._body.stream_type()}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if (data := self._body.frame(events)) or not more:
            await send({"type": "http.response.body", "body": data, "more_body": more})
        return bool(data)

    async def _send_events(self, send: Send) -> None:
        builder, silent, flowing = self._builder, True, False
        await self._write(send, builder.on_start())
        while True:
            messages = await self._events.take(linger=flowing)
            try:
                events, ended = self._to_events([each for each in messages if each])
            except Exception as error:  # the status has gone, so only the stream can say it
                log.exception("an answer could not be put into words")
                events, ended = builder.on_error(ErrorInfo.of(error)), True
            silent &= not await self._write(send, events, more=not ended)
            if ended:
                return
            flowing = any(messages)
            if None in messages:
                if silent:
                    await self._write(send, builder.keep_alive())
                silent = True

    def _to_events(self, messages: Iterable[_Message]) -> tuple[Events, bool]:
        """The messages' events, and whether those end the stream."""
        builder = self._builder
        events: list[Json | bytes] = []
        for message in messages:
            if isinstance(message, ErrorInfo):
                return [*events, *builder.on_error(message)], True
            choice, text = message
            if isinstance(text, Progress):
                events += self._progress_events(choice, text)
                continue
            if self._body.return_progress and self._handles:  # its last, before any text
                events += self._progress_events(choice, self._handles[choice].progress())
            for event in text:
                if isinstance(event, Piece):
                    events += builder.on_piece(choice, event)
                    continue
                if error_info := ErrorInfo.of_done(event):
                    return [*events, *builder.on_error(error_info)], True
                events += builder.on_done(choice, event)
                if dones := self._all_done(choice, event):
                    return [*events, *builder.on_end(dones)], True
        return events, False

    def _progress_events(self, choice: int, progress: Progress | None) -> Events:
        if not progress or progress.processed <= self._reported.get(choice, -1):
            return ()
        self._reported[choice] = progress.processed
        return self._builder.on_progress(choice, progress)
