"""A subprocess with limits on time and memory, for work that no thread could interrupt."""

import marshal
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from pintpot.errors import UnavailableError

_PIPE_BYTES = 1 << 16  # each read takes the GIL again
_KERNEL_ENFORCES = sys.platform == "linux"  # macOS ignores a limit on memory, and Windows has none
_WATCH_SECONDS = 0.02
_EXIT_SECONDS = 5.0  # from closing its pipes
_ATTEMPTS = 3
_FROM_OUTSIDE = (1, 2, 9, 15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM; Windows lacks some names


class Limits(NamedTuple):
    seconds: float  # of CPU time for each call, so that a busy machine makes no difference
    memory_bytes: int = 1 << 30
    stack_bytes: int = 0  # 0 is the default size


class SubprocessWorker:
    """Calls `handle` in a script that imports only `packages` and the standard library.

    One thread may use it at a time. It exits when closed or collected, or with this process.
    """

    def __init__(self, script: Path, packages: list[str], limits: Limits) -> None:
        """Does not wait for it to start. Raises OSError."""
        if getattr(sys, "frozen", False) or not sys.executable:
            raise ChildProcessError("this program has no Python to run")
        specs = map(find_spec, packages)
        folders = [Path(spec.origin).parents[1] for spec in specs if spec and spec.origin]
        arguments = [Path(__file__).with_name("subprocess_main.py"), script.stem, *limits]
        arguments += [*folders, script.parent]
        self._command = [sys.executable, "-I", "-S", *map(str, arguments)]
        self._limits = limits
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            self._command,
            bufsize=_PIPE_BYTES,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Keeps Ctrl-C from reaching the process; `creationflags` does that on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._ready = self._over_limit = False
        self.close = weakref.finalize(self, _end, self._process, os.getpid())

    @property
    def alive(self) -> bool:
        """False after a fork too, since only its parent can wait for it."""
        return self._process.poll() is None

    def call(self, *arguments: Any) -> Any:
        """The result, or None if the work hit a limit. Raises OSError if the process never started.

        A process that something else kills is restarted, and UnavailableError is raised if that
        keeps happening. The arguments must be of built-in types, not of subclasses.
        """
        message = marshal.dumps(arguments)
        for attempt in range(_ATTEMPTS):
            if attempt:
                self._start()
            try:
                if (result := self._round_trip(message)) is not None:
                    return result
                killed = self._was_killed()
            except BaseException:  # after Ctrl-C, this result must not be read as the next call's
                self.close()
                raise
            self.close()
            if not (killed or self._ready):
                raise ChildProcessError(f"{sys.executable} ended at once")
            if not killed:
                return None
        raise UnavailableError(
            f"A process that pintpot needs for this request was killed {_ATTEMPTS} times. The "
            "machine may be out of memory: free some, and try again."
        )

    def _was_killed(self) -> bool:
        """Whether something other than its limits killed it, such as the OOM killer."""
        with suppress(subprocess.TimeoutExpired):
            return -self._process.wait(_EXIT_SECONDS) in _FROM_OUTSIDE and not self._over_limit
        return False

    def _round_trip(self, message: bytes) -> Any:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        if not self._ready and stdout.read(1) != b"\0":
            return None
        self._ready = True
        with suppress(OSError, EOFError), nullcontext() if _KERNEL_ENFORCES else self._watched():
            marshal.dump(message, stdin)  # as one value, it is read in one go
            stdin.flush()
            return marshal.load(stdout)
        return None

    @contextmanager
    def _watched(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[done], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event) -> None:
        if done.wait(_WATCH_SECONDS):
            return
        with suppress(psutil.Error):
            # On Windows, a virtual environment's Python only starts the real one.
            started = psutil.Process(self._process.pid)
            worker = [started, *started.children()][-1]
            most_seconds = sum(worker.cpu_times()[:2]) + self._limits.seconds
            while not done.wait(_WATCH_SECONDS):
                slow = sum(worker.cpu_times()[:2]) > most_seconds
                if slow or worker.memory_info().rss > self._limits.memory_bytes:
                    self._over_limit = True
                    worker.kill()
                    return


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:  # and not a fork of it
        process.kill()
        with suppress(OSError), process:  # closes the pipes, and waits
            pass
