"""Detecting that a mapped weights file has changed since it was opened.

Deleting the file, or renaming another over it, does not affect an open mapping. Writing to it does.
"""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pintpot.errors import ModelError, WeightsChangedError


class FileStamp(NamedTuple):
    """If two stamps are equal, so are the files' contents."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


class FileMapping(mmap.mmap):
    file: "MappedFile"


class MappedFile:
    """Keeps the file open, but holds only a weak reference to the mapping."""

    def __init__(self, path: Path, descriptor: int, mapping: FileMapping) -> None:
        self.path = path
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._mapping = weakref.ref(mapping)
        self._guard: int | None = None
        self.stamp = self._stamp_now()
        self.digest: str | None = None  # of its content, once that is known

    def guard(self) -> None:
        """From now on, unreadable pages read as zeros and raise no SIGBUS. `check` after use."""
        from pintpot import _native

        if self._guard is None and (mapping := self._mapping()) is not None:
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            self._guard = _native.guard_mapping(address, len(mapping))
            weakref.finalize(mapping, _native.drop_guard, self._guard)

    def identify(self) -> str:
        """Returns the digest. The first call reads the whole file."""
        if self.digest is None:
            try:
                digest = self._read_digest()
            except OSError as error:
                raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from error
            self.check()
            self.digest = digest
        return self.digest

    def check(self) -> None:
        """Raise WeightsChangedError if the file has changed, or a read from it has failed."""
        try:
            now = self._stamp_now()
            if self._has_failed():
                what = "was cut short" if now.size < self.stamp.size else "could not be read"
            elif now[:2] == self.stamp[:2] or self._was_only_touched(now):
                return
            else:
                what = "was cut short" if now.size < self.stamp.size else "was overwritten"
        except OSError as error:
            what = f"could not be read ({error.strerror})"
        raise WeightsChangedError(self.path, what)

    def _was_only_touched(self, now: FileStamp) -> bool:
        if self.digest is None or now.size != self.stamp.size:
            return False
        if self._read_digest() != self.digest or self._stamp_now() != now:
            return False
        self.stamp = now
        return True

    def _has_failed(self) -> bool:
        from pintpot import _native

        is_mapped = self._mapping() is not None  # or the guard may be another file's by now
        return self._guard is not None and is_mapped and _native.guard_failed(self._guard)

    def _stamp_now(self) -> FileStamp:
        status = os.fstat(self._descriptor)
        return FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def _read_digest(self) -> str:
        import xxhash

        with open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(0)
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class FileWatcher:
    """Guards several files. Call `check` before returning anything computed from their weights."""

    def __init__(self, files: Iterable[MappedFile] = ()) -> None:
        self._files = tuple(files)
        for file in self._files:
            file.guard()

    def check(self) -> None:
        for file in self._files:
            file.check()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Checks on exit. A changed file replaces any other error, as it is the likely cause."""
        try:
            yield
        finally:
            self.check()
