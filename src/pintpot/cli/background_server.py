"""The server that `pintpot launch` starts. It runs until the last agent that uses it has ended.

CACHE/launch/PORT/server.log      what it says
CACHE/launch/PORT/server-PID-TIME an empty file that names its process
CACHE/launch/PORT/user-PID-TIME   likewise, for each `pintpot launch`
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from pintpot.cli.streams import notice
from pintpot.core.cache_dir import cache_dir, writing_to
from pintpot.errors import PintpotError

_POLL_SECONDS = 0.1
_STOP_SECONDS = 30.0
_READY = "Serving "


class BackgroundServer:
    """Entering it keeps the server alive, if a launch started that. Any other is left alone."""

    def __init__(self, port: int) -> None:
        self.folder = cache_dir() / "launch" / str(port)

    def __enter__(self) -> "BackgroundServer":
        with writing_to(self.folder):
            self._mark = self._record("user", psutil.Process())
        return self

    def __exit__(self, *_: object) -> None:
        with writing_to(self.folder):
            self._mark.unlink(missing_ok=True)
            if not list(self._running("user")):
                for server in self._running("server"):
                    notice("Stopping the server.")
                    with suppress(psutil.Error):
                        server.terminate()
                        server.wait(_STOP_SECONDS)

    def start(self, flags: list[str]) -> None:
        """Returns once it serves. Until then, what it says is shown."""
        path = self.folder / "server.log"
        with writing_to(self.folder):
            if list(self._running("server")):  # another launch was quicker
                return
            with path.open("wb") as log:
                server = psutil.Popen(
                    [sys.executable, "-P", "-m", "pintpot", "serve", *flags],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is the agent's
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            self._record("server", server)
            notice(f"Starting a server, which logs to {path}")
            with path.open(encoding="utf-8", errors="replace") as said:
                while True:
                    has_ended, line = server.poll() is not None, said.readline()
                    if line.startswith(_READY):
                        return
                    if line:
                        notice(line, end="")
                    elif has_ended:
                        raise PintpotError("The server did not start, for the reason above.")
                    else:
                        time.sleep(_POLL_SECONDS)

    def _record(self, role: str, process: psutil.Process) -> Path:
        (mark := self.folder / _name(role, process)).touch()
        return mark

    def _running(self, role: str) -> Iterator[psutil.Process]:
        for mark in self.folder.glob(f"{role}-*"):
            with suppress(psutil.Error, ValueError):
                process = psutil.Process(int(mark.name.split("-")[1]))
                if mark.name == _name(role, process) and process.status() != psutil.STATUS_ZOMBIE:
                    yield process
                    continue
            mark.unlink(missing_ok=True)


def _name(role: str, process: psutil.Process) -> str:
    """With its age at boot, since ids are reused, and the clock may be set."""
    return f"{role}-{process.pid}-{round(process.create_time() - psutil.boot_time())}"
