"""Runs chat templates in a subprocess, under limits of time, memory and output.

Jinja's sandbox keeps a template from reaching out, but not from working for ever. Nor would checks
on each operation: one comparison of nested lists can take years, and no thread can interrupt it.
"""

import os
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from pintpot.chat.subprocess_worker import Limits, SubprocessWorker

LIMITS = Limits(seconds=5.0)
_SCRIPT = Path(__file__).with_name("render_process.py")  # importing it would load Jinja here too


class RenderError(Exception):
    """Its message completes "The template ..."."""


class Renderer:
    """Thread-safe. Its process starts when first needed, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: SubprocessWorker | None = None

    def start(self) -> None:
        """Optional: the process can get ready while the caller does something else."""
        with self._lock, suppress(OSError):
            self._running()

    def check(self, source: str) -> None:
        """Compile it. That is under the limits too, since Jinja evaluates constants then."""
        self.render(source, None)

    def render(self, source: str, variables: dict[str, Any] | None) -> str:
        """The variables must be of JSON's types, not of subclasses. None only compiles."""
        try:
            with self._lock:
                result = self._running().call(source, variables)
        except OSError as error:
            from pintpot.chat.template import render_process

            warnings.warn(
                "The chat template runs with no limit on its time or memory, because no process "
                f"could be started for it ({error}).",
                stacklevel=1,
            )
            result = render_process.handle(source, variables)
        if result is None:
            raise RenderError(
                f"took over {LIMITS.seconds:g} seconds or {LIMITS.memory_bytes >> 20:,} MiB of "
                "memory, and was stopped"
            )
        text, problem = result
        if problem:
            raise RenderError(problem)
        return str(text)

    def _running(self) -> SubprocessWorker:
        if not (self._worker and self._worker.alive):
            self._worker = SubprocessWorker(_SCRIPT, ["jinja2", "markupsafe"], LIMITS)
        return self._worker

    def _reset_lock(self) -> None:
        """A fork leaves behind the thread that may have held the lock."""
        self._lock = threading.Lock()


shared = Renderer()
"""A process takes a tenth of a second to start, and keeps nothing but compiled templates."""

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared._reset_lock)
