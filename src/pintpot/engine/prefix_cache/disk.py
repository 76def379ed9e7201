"""The disk tier. A thread of its own writes and deletes, in order, so that steps need not wait."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from pintpot.engine.prefix_cache import files
from pintpot.engine.prefix_cache.blocks import Bytes, Node, Snapshot
from pintpot.engine.prefix_cache.folder import FULL, Folder
from pintpot.engine.prefix_cache.tier_index import TierIndex

log = logging.getLogger(__name__)

Write = tuple[files.CacheHeader, Bytes]


class DiskTier(TierIndex):
    """With no folder, its limit is 0 and nothing is ever put on it."""

    def __init__(self, folder: Folder | None, page_bytes: int, slot_bytes: int) -> None:
        sizes = page_bytes + files.HEADER_BYTES, slot_bytes + files.HEADER_BYTES
        super().__init__(folder.limit if folder else 0, *sizes)
        self.folder = folder
        self._state_bytes = {Node: page_bytes, Snapshot: slot_bytes}
        self.deadline: float | None = None  # by time.monotonic; no call waits beyond it
        self._max_backlog = max(2 * slot_bytes, 8 * page_bytes)
        # The most RAM that blocks on their way take: the backlog, and one that waits to join it.
        self.transit_bytes = self._max_backlog + max(slot_bytes, page_bytes) if folder else 0
        self.needs_audit = False  # whether a read or write has failed since the last `audit`
        self.failing = False  # whether a write has failed, and been warned of

        self._changed = threading.Condition()  # guards the next three
        self._tasks: deque[Write | Path] = deque()  # the first is in progress; a path is deleted
        self._backlog = 0  # bytes
        self._closed = False
        if folder:
            threading.Thread(target=self._run, name="pintpot-cache", daemon=True).start()

    def write(self, block: Node | Snapshot, state: Bytes) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._backlog + len(state) <= self._max_backlog, self._time_left()
            )
            self._backlog += len(state)
            self._queue((_header(block), state))
        self.add(block)

    def remove(self, block: Node | Snapshot) -> None:
        super().remove(block)
        self._queue(self._path(block))

    def read(self, block: Node | Snapshot) -> Bytes | None:
        """None, with a warning, if its file is gone or damaged."""
        assert self.folder
        self.flush()
        path = self._path(block)
        try:
            return files.read_state(path, self.folder.identity, self._state_bytes[type(block)])
        except (OSError, files.DamagedError) as error:
            log.warning("cannot use %s (%s), so its tokens are read again", path, error)
            self.needs_audit = True
            return None

    def allow_for(self, header: files.CacheHeader, state_bytes: int) -> None:
        """Count every file of its kind as at least this large: see `files` on the MTP layer."""
        if header.kind:
            self.slot_bytes = max(self.slot_bytes, state_bytes + files.HEADER_BYTES)
        else:
            self.page_bytes = max(self.page_bytes, state_bytes + files.HEADER_BYTES)

    def reclaim(self, size: int) -> None:
        if self.folder:
            self.folder.reclaim(self.used + size)

    def audit(self) -> list[Node | Snapshot]:
        """Fit the limit to the room on the disk, and list the blocks that have no file."""
        assert self.folder
        self.flush()
        self.needs_audit = False
        names = {path.name for path in self.folder.files()}
        blocks: list[Node | Snapshot] = [*self.snapshots, *self.pages]
        lost = [block for block in blocks if _header(block).name not in names]
        self.folder.check(self.used - sum(map(self.size, lost)))
        self.limit = self.folder.limit
        return lost

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks, self._time_left())

    def close(self) -> None:
        """Finish what the deadline allows, and let go of the folder."""
        self.flush()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self.folder:
            self.folder.close()

    def _time_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())

    def _path(self, block: Node | Snapshot) -> Path:
        assert self.folder
        return self.folder.path / _header(block).name

    def _queue(self, task: Write | Path) -> None:
        with self._changed:
            self._tasks.append(task)
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._closed)
                if self._closed:
                    return
            written = self._perform(self._tasks[0])
            with self._changed:
                self._tasks.popleft()
                self._backlog -= written
                self._changed.notify_all()

    def _perform(self, task: Write | Path) -> int:
        assert self.folder
        if isinstance(task, Path):
            with suppress(OSError):
                task.unlink()
            return 0
        header, state = task
        try:
            files.write(self.folder.path, self.folder.identity, header, state)
        except Exception as error:
            if not self.failing:
                full = getattr(error, "errno", None) in FULL
                log.warning(
                    "cannot write to %s (%s), so less of the cache is kept.%s",
                    self.folder.path,
                    error,
                    " Free some space, or lower --cache-disk." if full else "",
                )
            self.failing = self.needs_audit = True
        return len(state)


def _header(block: Node | Snapshot) -> files.CacheHeader:
    if isinstance(block, Node):
        return files.CacheHeader(block.parent.digest, block.tokens, block.last_used)
    parent, rewindable = block.node.parent.digest, block.end - block.earliest
    return files.CacheHeader(
        parent, block.tokens, block.last_used, block.kind, rewindable, block.heat
    )
