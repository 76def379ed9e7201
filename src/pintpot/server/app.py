"""The application, and the server that runs it."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn
from fastapi import Depends, FastAPI, Response

from pintpot.server import metrics, models, status
from pintpot.server.dialects import anthropic, embeddings, llama, ollama, openai, responses
from pintpot.server.http.access import AccessMiddleware
from pintpot.server.http.errors import EXPECTED, error_response
from pintpot.server.http.json_io import json_response
from pintpot.server.http.tls import Tls
from pintpot.server.page.routes import page_router
from pintpot.server.progress import ProgressLog
from pintpot.server.route_helpers import Routes
from pintpot.server.serving import ServerState

DIALECTS = (openai, responses, anthropic, llama, ollama, embeddings)


def create_app(state: ServerState) -> FastAPI:
    app = FastAPI(title="pintpot", version="1", openapi_url=None)
    routes = Routes(state)
    for module in (*DIALECTS, status, models):
        module.add_routes(routes)
    counter = metrics.add_routes(routes)

    @routes.router.get("/openapi.json", include_in_schema=False)
    def description() -> Response:
        return json_response(routes.describe(app.openapi()))

    app.include_router(routes.router, dependencies=[Depends(state.access.require_key)])
    app.include_router(status.health_router(state))
    if state.page:
        app.include_router(page_router(state))
    app.add_middleware(AccessMiddleware, state.access)
    app.add_middleware(metrics.MetricsMiddleware, counter)
    for kind in (*EXPECTED, Exception):  # the last is a fault of our own, which uvicorn logs
        app.add_exception_handler(kind, error_response)
    return app


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGINT or SIGTERM, and then raises that signal again."""

    def __init__(
        self, state: ServerState, on_stop: Callable[[], None] = lambda: None, tls: Tls | None = None
    ) -> None:
        config = uvicorn.Config(
            create_app(state),
            log_config=None,  # its warnings go to our log
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients' own, so that they are the ones to close
            timeout_graceful_shutdown=2,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        self._state = state
        self._on_stop = on_stop
        self._wake: Callable[[], object] = lambda: None

    def stop(self) -> None:
        """From any thread."""
        self.should_exit = True
        self._wake()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._wake()

    async def main_loop(self) -> None:
        """uvicorn's own loop polls ten times a second. Once is enough for the Date header."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.is_closed() or loop.call_soon_threadsafe(woken.set)
        progress = ProgressLog(self._state.models)
        while not await self.on_tick(0):
            progress.tick()
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), 1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        self._state.stop()  # uvicorn would wait for each answer to end
        await super().shutdown(sockets)
