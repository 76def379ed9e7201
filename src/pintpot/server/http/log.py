"""The server's log on standard error, written so that a stalled reader cannot stall the engine."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BACKLOG_LINES = 10_000
_FLUSH_SECONDS = 0.5


class _Handler(logging.Handler):
    """Drops lines once too many wait, as when nothing reads the pipe."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str] = queue.Queue(_BACKLOG_LINES)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.lines.put_nowait(f"{self.format(record)}\n")

    def write_all(self) -> None:
        # Not sys.stderr: Python cannot exit while a blocked thread holds that stream's lock.
        with suppress(OSError):
            while line := self.lines.get():
                os.write(2, line.encode(errors="backslashreplace"))


@contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    handler = _Handler()
    writer = threading.Thread(target=handler.write_all, name="pintpot-log", daemon=True)
    writer.start()
    logging.getLogger().addHandler(handler)
    logging.getLogger("pintpot").setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(queue.Full):
            handler.lines.put_nowait("")
        writer.join(_FLUSH_SECONDS)
