"""The server's log on standard error, written so that a stalled reader cannot stall the engine."""

import logging
import os
import queue
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STATUS = {"is_status": True}  # a record's `extra`: the next record replaces it, and "" ends it

_STATUS_SECONDS = 15.0  # between such lines, where they cannot be replaced
_BACKLOG_LINES = 10_000
_FLUSH_SECONDS = 0.5


class _Handler(logging.Handler):
    """Drops lines once too many wait, as when nothing reads the pipe."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str] = queue.Queue(_BACKLOG_LINES)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self._is_terminal = os.isatty(2)
        self._erase = ""  # takes the status line off a terminal
        self._status_due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        text, self._erase = self._erase, ""
        if not hasattr(record, "is_status"):
            text += f"{self.format(record)}\n"
        elif not record.getMessage():
            self._status_due = 0.0
        elif self._is_terminal:
            line = self.format(record)[: shutil.get_terminal_size().columns - 1]
            text, self._erase = text + line, f"\r{' ' * len(line)}\r"
        elif record.created >= self._status_due:
            text, self._status_due = f"{self.format(record)}\n", record.created + _STATUS_SECONDS
        if text:
            with suppress(queue.Full):
                self.lines.put_nowait(text)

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
