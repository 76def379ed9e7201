"""What a dialect builds on: the bodies that name a model, responses, and the server's state."""

import asyncio
import copy
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pintpot.runtime import Done, Piece, PreparedRequest, Progress, Runtime
from pintpot.runtime.catalog import Entry, UnknownModelError
from pintpot.runtime.switcher import STOPPING, Lease, LoadError, Switcher
from pintpot.server.http.access import Access
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, RequestModel, to_events

KEEP_ALIVE_SECONDS = 5.0

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
STOPPED = ErrorInfo(503, STOPPING)

Events = Iterable[Json | bytes]

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")


def _seconds(value: Any) -> Any:
    """Ollama takes Go's durations, such as 1h30m."""
    if not isinstance(value, str) or not re.fullmatch(rf"[-+]?(?:{_TERM.pattern})+", value[:100]):
        return value
    seconds = sum(float(count) * _UNITS[unit] for count, unit in _TERM.findall(value[:100]))
    return -seconds if value.startswith("-") else seconds


class ModelBody(RequestModel):
    """The body of a request that needs a model."""

    model: Any = None
    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = Field(
        None,
        validation_alias=AliasChoices("keep_alive", "ttl"),  # Ollama's name, and LM Studio's
        description='seconds, or a duration such as "10m"',
    )


class ResponseBuilder(ABC):
    """Builds one response in one dialect, with a choice for each job.

    `full_body` is for a response that is not streamed. The other methods give a stream's events.
    """

    jobs: Sequence[PreparedRequest]
    load_seconds = 0.0  # how long the request waited for its model; set after `prepare`

    @abstractmethod
    def full_body(self, pieces: Sequence[Sequence[Piece]], dones: Sequence[Done]) -> object: ...

    def on_start(self) -> Events:
        return ()

    def on_progress(self, choice: int, progress: Progress) -> Events:
        """With `return_progress`: as the prompt is read, and always once at its end."""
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


class GenerationBody(ModelBody):
    """The body of a request that runs the model.

    A stream may have to begin before its model is loaded, and so before there is a builder.
    """

    stream: bool = False
    return_progress: bool = False

    @abstractmethod
    def prepare(self, state: "ServerState") -> ResponseBuilder:
        """Check, render and tokenize, which can take a while."""

    def stream_type(self) -> str:
        return STREAM_HEADERS["content-type"]

    def frame(self, events: Events) -> bytes:
        return to_events(events)

    def while_waiting(self) -> Events:
        """Keeps a stream alive until its model is loaded."""
        return [b": keep-alive\n\n"]

    def on_early_error(self, error_info: ErrorInfo) -> Events:
        """Ends a stream that has no builder."""
        return [error_info.for_openai()]

    def streams_error(self, error_info: ErrorInfo) -> bool:
        """Whether a stream's client needs this error as an event, even if a status could say it."""
        return False


@dataclass
class ServerState:
    """What the routes share: the models, the user's options, and the responses in flight."""

    models: Switcher
    keep_alive_seconds: float = KEEP_ALIVE_SECONDS  # between a silent stream's events
    access: Access = field(default_factory=Access)
    max_tokens: int | None = None  # a cap on what any request asks for
    page: bool = True
    in_flight: set[Callable[[ErrorInfo], None]] = field(default_factory=set, init=False)
    _runtime: Runtime | None = field(default=None, init=False)

    @property
    def runtime(self) -> Runtime:
        """The request's model. Only the state that `prepare` is given has one."""
        assert self._runtime
        return self._runtime

    def with_runtime(self, runtime: Runtime) -> "ServerState":
        state = copy.copy(self)
        state._runtime = runtime
        return state

    async def find(self, name: object) -> Entry:
        """The model that a client's name means, or a 404. It loads nothing."""
        try:
            return await run_in_threadpool(self.models.find, name if isinstance(name, str) else "")
        except UnknownModelError as error:
            raise HTTPException(404, str(error)) from None

    @asynccontextmanager
    async def using(self, name: object, keep_alive: float | None = None) -> AsyncIterator[Runtime]:
        """Waits for the model, which stays loaded until the block ends."""
        lease = self.models.acquire(await self.find(name), keep_alive)
        try:
            yield await granted(lease)
        finally:
            lease.release()

    async def unload(self, name: object) -> None:
        """At once, or else when its running requests have ended."""
        await run_in_threadpool(self.models.unload, await self.find(name))

    def stop(self) -> None:
        self.models.stop()
        fault = self.models.fault
        for abort in self.in_flight:
            abort(ErrorInfo(500, fault) if fault else STOPPED)


async def granted(lease: Lease) -> Runtime:
    try:
        if lease.runtime.done():
            return lease.runtime.result()
        return await asyncio.wrap_future(lease.runtime)
    except LoadError as error:
        raise HTTPException(500, str(error)) from None
