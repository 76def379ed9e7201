"""Long work that writes no text, and so has no `GenerationResponse` to end it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pintpot.server.http.errors import ErrorInfo
from pintpot.server.serving import ServerState


class CancellableResponse(Response):
    """Sends what `work` returns. It is cancelled if the client hangs up or the server stops."""

    def __init__(
        self, state: ServerState, work: Callable[[], Coroutine[Any, Any, Response]]
    ) -> None:
        super().__init__()
        self._state = state
        self._work = work
        self._why = ErrorInfo(499, "The client hung up.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._work())

        def abort(why: ErrorInfo) -> None:
            self._why = why
            work.cancel()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        watcher = asyncio.create_task(watch())
        self._state.in_flight.add(abort)
        try:
            await asyncio.wait([work])
        finally:
            self._state.in_flight.discard(abort)
            watcher.cancel()
            work.cancel()
        response = self._why.response(Request(scope)) if work.cancelled() else work.result()
        await response(scope, receive, send)
