"""Passes messages from the engine's thread to the event loop, waking it as seldom as it can."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

Message = TypeVar("Message")

LINGER_SECONDS = 0.04  # text still looks smooth, and each waking costs a busy core about 0.3 ms


class EventQueue(Generic[Message]):
    """A loop that is woken for each token takes the GIL just when the engine needs it.

    So after a delivery the reader waits a little, and then collects what has come meanwhile.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._messages: deque[Message] = deque()
        self._woken = asyncio.Event()
        self._asleep = False

    def put(self, message: Message, urgent: bool = True) -> None:
        """From any thread. One that is not urgent may wait for `LINGER_SECONDS`."""
        self._messages.append(message)
        if urgent or self._asleep:
            self._asleep = False
            with suppress(RuntimeError):  # the loop closes before the engine does
                self._loop.call_soon_threadsafe(self._woken.set)

    async def take(self, linger: bool = False) -> list[Message]:
        """All that have come, and at least one."""
        if linger:
            timer = self._loop.call_later(LINGER_SECONDS, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        while True:
            self._woken.clear()
            self._asleep = True  # before looking, so that no message falls in between
            if self._messages:
                self._asleep = False
                return [self._messages.popleft() for _ in range(len(self._messages))]
            await self._woken.wait()
