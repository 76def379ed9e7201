"""Runs chat templates in a child process, under limits of time, memory and output.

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

from pintpot.chat.child import Child, Limits
from pintpot.chat.template import render_process

LIMITS = Limits(seconds=5.0)


class RenderError(Exception):
    """Its message completes "The template ..."."""


class Renderer:
    """Threads take turns. Its process starts when it is needed, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child | None = None

    def start(self) -> None:
        """Optional: the process can get ready while the caller does something else."""
        with self._lock, suppress(OSError):
            self._running()

    def check(self, source: str) -> None:
        """Compiling is under the limits too, since Jinja works out constants then."""
        self._answer(source, None)

    def render(self, source: str, variables: dict[str, Any]) -> str:
        """The variables are of JSON's types, and of no subclass."""
        return self._answer(source, variables)

    def _answer(self, source: str, variables: dict[str, Any] | None) -> str:
        try:
            with self._lock:
                answer = self._running().ask(source, variables)
        except OSError as error:
            from pintpot.chat.template import render_process

            warnings.warn(
                "The chat template runs with no limit on its time or memory, because no process "
                f"could be started for it ({error}).",
                stacklevel=1,
            )
            answer = render_process.answer(source, variables)
        if answer is None:
            raise RenderError(
                f"took over {LIMITS.seconds:g} seconds or {LIMITS.memory_bytes >> 20:,} MiB of "
                "memory, and was stopped"
            )
        text, problem = answer
        if problem:
            raise RenderError(problem)
        return str(text)

    def _running(self) -> Child:
        if not (self._child and self._child.alive):
            self._child = Child(Path(render_process.__file__), ["jinja2", "markupsafe"], LIMITS)
        return self._child

    def _forget_turns(self) -> None:
        """A fork leaves behind the thread that may have held the lock."""
        self._lock = threading.Lock()


shared = Renderer()
"""A process takes a tenth of a second to start, and keeps nothing but compiled templates."""

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared._forget_turns)
