"""The application, and the server that runs it."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn
from fastapi import Depends, FastAPI, Response

from pintpot.server import metrics, page, status
from pintpot.server.dialects import anthropic, llama, openai, responses
from pintpot.server.dialects.routing import Routes
from pintpot.server.http.access import Guard
from pintpot.server.http.exchange import Service
from pintpot.server.http.failures import EXPECTED, error_response
from pintpot.server.http.tls import Tls
from pintpot.server.http.wire import json_response


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="pintpot", version="1", openapi_url=None)
    routes = Routes(service)
    for module in (openai, responses, anthropic, llama, status):
        module.add_routes(routes)
    counter = metrics.add_routes(routes)

    @routes.router.get("/openapi.json", include_in_schema=False)
    def description() -> Response:
        return json_response(routes.describe(app.openapi()))

    app.include_router(routes.router, dependencies=[Depends(service.access.require_key)])
    app.include_router(status.health_router)
    if service.page:
        app.include_router(page.router(service))
    app.add_middleware(Guard, service.access)
    app.add_middleware(metrics.Metrics, counter)
    for kind in (*EXPECTED, Exception):  # the last is a fault of our own, which uvicorn logs
        app.add_exception_handler(kind, error_response)
    return app


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGINT or SIGTERM, and then raises that signal again."""

    def __init__(
        self, service: Service, on_stop: Callable[[], None] = lambda: None, tls: Tls | None = None
    ) -> None:
        config = uvicorn.Config(
            create_app(service),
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
        self._service = service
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
        """uvicorn's own looks ten times a second. Once is enough for the Date header."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.is_closed() or loop.call_soon_threadsafe(woken.set)
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), 1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        self._service.stop()  # uvicorn would wait for each answer to end
        await super().shutdown(sockets)
