"""Time limits on waiting for a GPU, whatever its API."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from pintpot.errors import DeviceError

log = logging.getLogger(__name__)

WAIT_SECONDS = 120.0
"""The longest that a sound GPU leaves us waiting. The engine aims at steps of 15 seconds."""

_SPIN_SECONDS = 0.02  # longer than a decode step, whose end a sleep would overshoot
_SLEEP_SECONDS = 0.0005


class DeviceTimeoutError(DeviceError):
    def __init__(self) -> None:
        super().__init__(f"it gave no answer for {WAIT_SECONDS:.0f} seconds")


def wait_until(done: Callable[[], bool]) -> None:
    """Polls, because a driver's own waits cannot be cut short."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began  # before asking, in case the process is suspended
        if done():
            return
        if waited > WAIT_SECONDS:
            raise DeviceTimeoutError
        if waited > _SPIN_SECONDS:
            time.sleep(_SLEEP_SECONDS)


class Watchdog:
    """Ends the process if a call into a driver never returns, since no thread can be interrupted.

    Even a launch blocks, once the queue behind a kernel that hangs is full.
    """

    _LOOKS = 10

    def __init__(self) -> None:
        self._calls: dict[int, list[Any]] = {}  # by thread: the name, and how often it was seen
        threading.Thread(target=self._run, name="pintpot-watchdog", daemon=True).start()

    def watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        calls = self._calls

        def call(*arguments: object) -> Any:
            calls[thread := threading.get_ident()] = [name, 0]
            try:
                return function(*arguments)
            finally:
                calls.pop(thread, None)

        return call

    def _run(self) -> None:
        while True:
            time.sleep(WAIT_SECONDS / self._LOOKS)
            for call in list(self._calls.values()):
                call[1] += 1
                if call[1] > self._LOOKS:
                    log.critical("%s, in %s. Exiting.", DeviceTimeoutError().summary, call[0])
                    os._exit(1)
