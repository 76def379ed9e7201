"""Preparing image files, with a cache, because an agent sends them all again on each turn."""

import hashlib
import threading
from functools import partial

from pintpot.core.lru_cache import ENTRY_BYTES, LruCache
from pintpot.vision.decoding import decode
from pintpot.vision.image import Pixels, PreparedImage, TokenRange
from pintpot.vision.image_file import check_file_size

CACHED_FILES = 4096


class ImageReader:
    """Any thread may call it. One image is decoded at a time, which bounds the memory taken.

    An image holds its file and not its pixels, which are far larger and seldom needed twice.
    """

    def __init__(self, tokens: TokenRange, token_side: int, encoder: bytes = b"") -> None:
        self.tokens = tokens
        self._side = token_side
        self._encoder = encoder
        self._cache: LruCache[bytes, tuple[bytes, int, int]] = LruCache(CACHED_FILES * ENTRY_BYTES)
        self._latest: tuple[bytes, Pixels] | None = None
        self._decode_lock = threading.Lock()

    def read(self, data: bytes) -> PreparedImage:
        """From a PNG, JPEG or WebP file. Raises RequestError if it is broken or too large."""
        check_file_size(len(data))
        key = hashlib.sha256(data).digest()
        facts = self._cache.get(key) or self._describe(self._pixels(key, data))
        self._cache.put(key, facts)
        return PreparedImage(*facts, partial(self._pixels, key, data))

    def _describe(self, pixels: Pixels) -> tuple[bytes, int, int]:
        height, width, _ = pixels.shape
        digest = hashlib.sha256(self._encoder + f"{height}x{width}:".encode())
        digest.update(pixels.data)
        return digest.digest(), height // self._side, width // self._side

    def _pixels(self, key: bytes, data: bytes) -> Pixels:
        with self._decode_lock:
            if self._latest is None or self._latest[0] != key:
                self._latest = key, decode(data, self.tokens, self._side)
            return self._latest[1]
