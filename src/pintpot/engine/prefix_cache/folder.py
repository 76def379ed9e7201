"""One model's private folder under --slot-save-path, which one process at a time may use."""

import errno
import hashlib
import logging
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from pintpot.core.units import MIB
from pintpot.engine.prefix_cache import files
from pintpot.engine.prefix_cache.blocks import DIGEST_BYTES
from pintpot.engine.prefix_cache.labels import Label, read_label, write_label
from pintpot.errors import SettingsError

log = logging.getLogger(__name__)

_LOCK = "lock"
_CLOSING = "closing"  # a file: whoever holds the lock is saving, and will then let go
_NAME = re.compile(rf"pintpot-[0-9a-f]{{{2 * DIGEST_BYTES}}}")

_LOCK_SECONDS = 1.0  # a server of another model locks each folder for a moment as it starts
_CLOSING_SECONDS = 30.0

FULL = (errno.ENOSPC, errno.EDQUOT)
LEFT_FREE = 1024 * MIB
"""The cache leaves this much of the disk to others, or a tenth of its room if that is less."""


class Folder:
    def __init__(self, path: Path, identity: bytes, limit: int, lock: BaseFileLock) -> None:
        self.path = path
        self.identity = identity
        self.limit = self._allowed = limit  # bytes, with those of idle folders beside it
        self._lock = lock
        self._label: Label | None = None
        self._others = {other: _size(other) for other in _idle_neighbours(path)}

    def files(self) -> list[Path]:
        return cache_files(self.path)

    def label(self, label: Label) -> None:
        self._label = label
        with suppress(OSError):  # on a full disk; the folder's name is enough to find it again
            write_label(self.path, label)

    def check(self, used: int) -> None:
        """Make it again if it was deleted, and fit `limit` to the disk. Its files hold `used`."""
        try:
            if not (self.path / _LOCK).exists():
                self._lock.release()
                self._lock = _claim(self.path)
                if self._label:
                    self.label(self._label)
            room = used + sum(self._others.values()) + shutil.disk_usage(self.path).free
        except OSError:
            room = 0
        room -= min(LEFT_FREE, room // 10)
        if room < self._allowed == self.limit:
            log.info("the disk of %s has room for %d MiB of cache", self.path.parent, room // MIB)
        self.limit = min(self._allowed, room)

    def reclaim(self, wanted: int) -> None:
        """Empty other models' folders, oldest first, until this one can hold `wanted` bytes."""
        while self._others and wanted + sum(self._others.values()) > self.limit:
            other = next(iter(self._others))
            del self._others[other]
            with suppress(OSError), _lock(other):  # Timeout is an OSError: it is in use by now
                for path in cache_files(other):
                    path.unlink()

    def announce_closing(self) -> None:
        with suppress(OSError):
            (self.path / _CLOSING).touch(0o600)

    def close(self) -> None:
        if self._lock.is_locked:
            _clear_closing(self.path)
        self._lock.release()


def folder_name(owner: str) -> str:
    """For a new folder. `owner` names all that its files depend on."""
    identity = hashlib.sha256(f"{files.VERSION} {owner}".encode()).digest()[:DIGEST_BYTES]
    return f"pintpot-{identity.hex()}"


def open_folder(path: Path, limit: int) -> Folder | None:
    """None, with a warning, if it is busy or its disk is full."""
    root, identity = path.parent, bytes.fromhex(path.name.removeprefix("pintpot-"))
    try:
        return Folder(path, identity, limit, _claim(path))
    except Timeout:
        log.warning("another process is using %s, so this one keeps no cache on disk", path)
    except OSError as error:
        if error.errno not in FULL:
            raise SettingsError(
                f"Cannot keep the cache in {root}: {error.strerror}. Give --slot-save-path a "
                "folder that you can write to."
            ) from None
        log.warning("the disk of %s is full, so no cache is kept on it", root)
    return None


def try_root(root: Path) -> None:
    """Raise OSError unless it can hold a private folder, which exFAT and NTFS disks cannot."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as name:
        trial = Path(name)
        if not _is_ours(trial) or (hasattr(os, "getuid") and trial.stat().st_mode & 0o077):
            raise PermissionError(errno.EACCES, "other users could read them there")


def list_folders(root: Path) -> dict[Path, Label | None]:
    """This user's, the one that was written last first. It makes and locks nothing."""
    changed = {}
    for folder in root.glob("pintpot-*"):
        with suppress(OSError):
            if _NAME.fullmatch(folder.name) and _is_ours(folder):
                changed[folder] = folder.stat().st_mtime_ns
    return {each: read_label(each) for each in sorted(changed, key=lambda each: -changed[each])}


def label_idle(folder: Path, label: Label) -> None:
    with suppress(OSError), _lock(folder):  # Timeout is an OSError: it is in use
        write_label(folder, label)


def _claim(folder: Path) -> BaseFileLock:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(errno.EACCES, f"{folder.name} is a link or another user's")
    folder.chmod(0o700)
    lock = _lock(folder)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        if is_closing := (folder / _CLOSING).exists():
            log.info("waiting for the last server to finish saving in %s", folder)
        lock.acquire(timeout=_CLOSING_SECONDS if is_closing else 0.1)  # it may just have finished
    _clear_closing(folder)  # after a crash
    return lock


def _clear_closing(folder: Path) -> None:
    with suppress(OSError):
        (folder / _CLOSING).unlink()


def _lock(folder: Path) -> BaseFileLock:
    return FileLock(folder / _LOCK, timeout=0, mode=0o600, thread_local=False)


def _is_ours(folder: Path) -> bool:
    mine = not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid()
    return mine and not folder.is_symlink()


def _idle_neighbours(folder: Path) -> list[Path]:
    changed = {}
    for other in folder.parent.iterdir():
        with suppress(OSError):
            if other != folder and _NAME.fullmatch(other.name) and _is_ours(other):
                times = [path.stat().st_mtime for path in cache_files(other)]
                with _lock(other):
                    changed[other] = max(times, default=0)
    return sorted(changed, key=changed.__getitem__)


def cache_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if path.suffix in files.SUFFIXES]
    return []


def _size(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in cache_files(folder))
    return 0
