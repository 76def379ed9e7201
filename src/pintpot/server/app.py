"""The application, and the server that runs it."""

import socket

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pintpot.errors import RequestError
from pintpot.server import llama, openai
from pintpot.server.exchange import Service
from pintpot.server.wire import error_response, fault_response


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="pintpot", openapi_url=None)
    app.include_router(openai.routes(service))
    app.include_router(llama.routes(service))
    for kind in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, error_response)
    app.add_exception_handler(Exception, fault_response)
    return app


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGINT or SIGTERM, and then raises that signal again."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients' own, so that they are the ones to close
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.abandon_all()  # uvicorn would wait for each answer to end
        await super().shutdown(sockets)
