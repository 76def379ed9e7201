"""Pulling and deleting models: the only routes that download, or that change the disk."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from pintpot.errors import ModelError, PintpotError
from pintpot.hub.download import RemoteFile
from pintpot.hub.local import ModelNotFoundError
from pintpot.hub.remove import plan_removal
from pintpot.plan.pull import pull
from pintpot.runtime.catalog import OneModel
from pintpot.server.dialects.common.cancellable import CancellableResponse
from pintpot.server.dialects.ollama.listing import NameBody, digest
from pintpot.server.dialects.ollama.response import NDJSON, to_lines
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, json_response
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import STREAM_HEADERS, ServerState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class PullBody(NameBody):
    stream: bool = True


class _CancelledError(PintpotError):
    pass


class _Pull:
    """Runs in a thread that the server does not wait for. What has arrived is kept."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._completed: dict[RemoteFile, int] = {}
        self._cancelled = False
        self._ended = False
        self._error: ErrorInfo | None = None

    async def lines(self, state: ServerState) -> AsyncGenerator[Json | ErrorInfo]:
        """Closing this stops the download."""
        threading.Thread(target=self._run, name="pintpot-pull", daemon=True).start()
        state.in_flight.add(self._end)
        try:
            yield {"status": "pulling manifest"}
            sent: dict[RemoteFile, int] = {}
            ended, quiet = False, 0.0
            while not ended:
                await asyncio.sleep(_POLL_SECONDS)
                ended, completed = self._ended, dict(self._completed)
                news = [_line(*each) for each in completed.items() if each not in sent.items()]
                sent, quiet = completed, quiet + _POLL_SECONDS
                if not news and quiet > state.keep_alive_seconds:
                    news = [_line(*each) for each in sent.items()][-1:] or [{"status": "pulling"}]
                for line in news:
                    quiet = 0
                    yield line
            yield self._error or {"status": "success"}
        finally:
            self._cancelled = True
            state.in_flight.discard(self._end)

    def _run(self) -> None:
        try:
            model = pull(self._name, progress=self._note)
        except PintpotError as error:
            self._end(ErrorInfo(400, str(error)))
        except Exception as error:
            log.exception("a model could not be pulled")
            self._end(ErrorInfo.of(error))
        else:
            log.info("pulled %s", model.name)
            self._ended = True

    def _note(self, file: RemoteFile, completed: int) -> None:
        if self._cancelled:
            raise _CancelledError
        self._completed[file] = completed

    def _end(self, error: ErrorInfo) -> None:
        self._error, self._ended = error, True


def _line(file: RemoteFile, completed: int) -> Json:
    return {
        "status": f"pulling {file.name}",
        "digest": f"sha256:{file.sha256 or digest(file.version)}",
        "total": file.size,
        "completed": completed,
    }


async def _streamed(lines: AsyncGenerator[Json | ErrorInfo]) -> AsyncIterator[bytes]:
    async with aclosing(lines):
        async for line in lines:
            yield to_lines([line.for_ollama() if isinstance(line, ErrorInfo) else line])


async def _outcome(lines: AsyncGenerator[Json | ErrorInfo]) -> Response:
    async with aclosing(lines):
        async for line in lines:
            if isinstance(line, ErrorInfo):
                raise HTTPException(line.status, line.message)
    return json_response(line)


async def _delete(state: ServerState, name: str) -> None:
    removal, models = await run_in_threadpool(plan_removal, name), state.models
    paths = {copy.path.resolve() for copy in removal.copies}
    if (entry := models.latest) and entry.path.resolve() in paths:
        await run_in_threadpool(models.unload, entry)
        if models.status(entry).value != "unloaded":
            raise HTTPException(409, f"{entry.name} is in use. Delete it once its requests end.")
    await run_in_threadpool(removal.delete)
    log.info("deleted %s", removal.name)


def _require_a_store(state: ServerState) -> None:
    """A key to one model is no key to its owner's disk."""
    if isinstance(state.models.catalog, OneModel):
        raise HTTPException(
            403, "This server serves one model. Start it without -m to pull and delete models."
        )


def add_routes(routes: Routes) -> None:
    state = routes.state

    async def start_pull(body: PullBody) -> Response:
        _require_a_store(state)
        lines = _Pull(body.model).lines(state)
        if not body.stream:
            return CancellableResponse(state, partial(_outcome, lines))
        return StreamingResponse(_streamed(lines), 200, STREAM_HEADERS | {"content-type": NDJSON})

    async def delete(body: NameBody) -> Response:
        _require_a_store(state)
        try:
            await _delete(state, body.model)
        except ModelError as error:
            status = 404 if isinstance(error, ModelNotFoundError) else 400
            raise HTTPException(status, str(error)) from None
        return json_response({"status": "success"})

    routes.post("/api/pull", PullBody, start_pull, owner_only=True)
    routes.post("/api/delete", NameBody, delete, method="DELETE", owner_only=True)
