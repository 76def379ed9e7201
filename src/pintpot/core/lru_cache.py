"""A cache for slow work that repeats, since each turn sends its whole history again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

ENTRY_BYTES = 256  # Python's overhead for each entry


class LruCache(Generic[Key, Value]):
    """Thread-safe, and bounded in bytes. It evicts the least recently used entry."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Key, value: Value, size: int = 0) -> None:
        """`size` is the bytes that the key and the value hold."""
        size += ENTRY_BYTES
        with self._lock:
            if key in self._entries or size > self._limit_bytes:
                return
            self._entries[key] = value, size
            self.used_bytes += size
            while self.used_bytes > self._limit_bytes:
                self.used_bytes -= self._entries.popitem(last=False)[1][1]
