"""Time limits on waiting for a GPU, whatever its API."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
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


@dataclass(eq=False, slots=True)
class _Running:
    what: str
    progress: Callable[[], object]
    seen: object = None
    looks: int = 0  # since it last made progress


class Watchdog:
    """Ends the process if native code never returns, since no thread can be interrupted.

    Even a launch blocks, once the queue behind a kernel that hangs is full. It allows twice
    WAIT_SECONDS, so that a wait which can fail cleanly does so first.
    """

    _LOOKS = 10

    def __init__(self) -> None:
        self._running: set[_Running] = set()
        threading.Thread(target=self._run, name="pintpot-watchdog", daemon=True).start()

    def watched(
        self, what: str, function: Callable[..., Any], progress: Callable[[], object] = lambda: None
    ) -> Callable[..., Any]:
        """The time starts again whenever `progress`, called on another thread, changes."""
        running = self._running

        def call(*arguments: object) -> Any:
            running.add(entry := _Running(what, progress))
            try:
                return function(*arguments)
            finally:
                running.remove(entry)

        return call

    def _run(self) -> None:
        while True:
            time.sleep(2 * WAIT_SECONDS / self._LOOKS)
            for entry in self._running.copy():
                before, entry.seen = entry.seen, entry.progress()
                entry.looks = entry.looks + 1 if entry.seen == before else 0
                if entry.looks > self._LOOKS:
                    log.critical(
                        "%s has hung for %.0f seconds. Exiting.", entry.what, 2 * WAIT_SECONDS
                    )
                    os._exit(1)


@cache
def watchdog() -> Watchdog:
    return Watchdog()
