"""Runs a request on the engine and sends its response, whole or as a stream, in any dialect."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from pintpot.engine import Handle
from pintpot.engine.request import Finish
from pintpot.runtime import Done, Piece, PreparedRequest, Runtime
from pintpot.server.http.access import Access
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.event_queue import EventQueue
from pintpot.server.http.json_io import Json, RequestModel, json_response, to_events

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_STOPPING = ErrorInfo(503, "pintpot stopped before the answer was complete.")
_DISCONNECTED = ErrorInfo(499, "The client hung up.")  # as nginx logs it; no client sees it

Events = Iterable[Json | bytes]
_Text = Iterable[Piece | Done]
_Message = tuple[int, _Text] | ErrorInfo  # the number is the choice


class ResponseBuilder(ABC):
    """Builds one response in one dialect, with a choice for each job.

    `full_body` is for a response that is not streamed. The other methods give a stream's events.
    """

    jobs: Sequence[PreparedRequest]

    @abstractmethod
    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object: ...

    def on_start(self) -> Events:
        return ()

    @abstractmethod
    def on_piece(self, choice: int, piece: Piece) -> Events: ...

    @abstractmethod
    def on_done(self, choice: int, done: Done) -> Events: ...

    def on_end(self, dones: Sequence[Done]) -> Events:
        """After every choice is done."""
        return ()

    def keep_alive(self) -> Events:
        return [b": keep-alive\n\n"]

    def on_error(self, error_info: ErrorInfo) -> Events:
        """The stream's last events, in place of the rest."""
        return [error_info.for_openai()]


class GenerationBody(RequestModel):
    """The body of a request that runs the model."""

    stream: bool = False

    @abstractmethod
    def prepare(self, state: "ServerState") -> ResponseBuilder:
        """Check, render and tokenize, which can take a while."""


@dataclass
class ServerState:
    """What the routes share: the runtime, the user's options, and the responses in flight."""

    runtime: Runtime
    keep_alive_seconds: float = KEEP_ALIVE_SECONDS
    access: Access = field(default_factory=Access)
    max_tokens: int | None = None  # a cap on what any request asks for
    page: bool = True
    in_flight: set["GenerationResponse"] = field(default_factory=set, init=False)
    stopping: bool = field(default=False, init=False)

    async def generate(self, body: GenerationBody) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        loop = asyncio.get_running_loop()
        return await run_in_threadpool(GenerationResponse, self, loop, body)

    def stop(self) -> None:
        self.stopping = True
        for response in self.in_flight:
            response.abort(_STOPPING)


class GenerationResponse(Response):
    """Prepares and submits a request's jobs when made, and cancels them if the client hangs up."""

    def __init__(
        self, state: ServerState, loop: asyncio.AbstractEventLoop, body: GenerationBody
    ) -> None:
        super().__init__()
        self._state = state
        self._builder = builder = body.prepare(state)
        self._stream = body.stream
        self._texts: list[list[_Text]] = [[] for _ in builder.jobs]  # of an answer sent whole
        self._dones: dict[int, Done] = {}
        self._events = EventQueue[_Message | None](loop)  # None is the keep-alive timer's tick
        self._handles: list[Handle] = []
        try:
            for choice, job in enumerate(builder.jobs):
                self._handles.append(state.runtime.submit(job, partial(self._on_text, choice)))
        except BaseException:
            self._cancel()
            raise

    def abort(self, why: ErrorInfo) -> None:
        """End now, without waiting for the engine to finish its step or the client to read."""
        self._events.put(why)
        self._cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._state.in_flight.add(self)
        if self._state.stopping:
            self.abort(_STOPPING)
        tasks = [asyncio.create_task(self._abort_on_disconnect(receive))]
        try:
            if self._stream:
                tasks.append(asyncio.create_task(self._tick()))
                await self._send_events(send)
            else:
                await (await self._full_response(Request(scope)))(scope, receive, send)
        finally:
            self._cancel()
            self._state.in_flight.discard(self)
            for task in tasks:
                task.cancel()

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

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abort(_DISCONNECTED)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._state.keep_alive_seconds)
            self._events.put(None)

    def _all_done(self, choice: int, done: Done) -> list[Done] | None:
        """Records that a choice is done. After the last, returns them all in order."""
        log.info("%s", _summary(done.finish))
        self._dones[choice] = done
        if len(self._dones) < len(self._texts):
            return None
        return [self._dones[choice] for choice in sorted(self._dones)]

    async def _full_response(self, request: Request) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._texts]

        def read(choice: int, text: _Text) -> Response | None:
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

    async def _send_events(self, send: Send) -> None:
        async def write(events: Events, more: bool = True) -> bool:
            if (data := to_events(events)) or not more:
                await send({"type": "http.response.body", "body": data, "more_body": more})
            return bool(data)

        builder, silent, flowing = self._builder, True, False
        headers = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(builder.on_start())
        while True:
            messages = await self._events.take(linger=flowing)
            try:
                events, ended = self._to_events([each for each in messages if each])
            except Exception as error:  # the status has gone, so only the stream can say it
                log.exception("an answer could not be put into words")
                events, ended = builder.on_error(ErrorInfo.of(error)), True
            silent &= not await write(events, more=not ended)
            if ended:
                return
            flowing = any(messages)
            if None in messages:
                if silent:
                    await write(builder.keep_alive())
                silent = True

    def _to_events(self, messages: Iterable[_Message]) -> tuple[Events, bool]:
        """The messages' events, and whether those end the stream."""
        builder = self._builder
        events: list[Json | bytes] = []
        for message in messages:
            if isinstance(message, ErrorInfo):
                return [*events, *builder.on_error(message)], True
            choice, text = message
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


def _summary(finish: Finish) -> str:
    text = f"answered with {finish.generated_tokens} tokens"
    if finish.generated_tokens > 1 and finish.generation_seconds:  # the first came with the prompt
        text += f", {(finish.generated_tokens - 1) / finish.generation_seconds:.1f} a second"
    for source, drafts in finish.drafts.items():
        if drafts.drafted:
            rate = drafts.accepted / drafts.drafted
            text += f"; {drafts.accepted} of {drafts.drafted} {source} drafts accepted ({rate:.0%})"
    return text
