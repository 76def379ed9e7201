"""Weights that cannot be used where the file has them, and are copied only while needed."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray


class OnlyCopy(mmap.mmap):
    """Memory that no file backs, so that its bytes are lost if it is released."""


class Deferred:
    """`data` reads as zeros and takes no memory, except between a `hold` and its `let_go`."""

    def __init__(self, shape: tuple[int, ...], write: Callable[[NDArray[np.uint8]], None]) -> None:
        self._memory = OnlyCopy(-1, math.prod(shape), access=mmap.ACCESS_COPY)
        self._write, self._holders = write, 0
        self.data: NDArray[np.uint8] = np.frombuffer(self._memory, np.uint8).reshape(shape)

    def hold(self) -> None:
        if not self._holders:
            self._advise("MADV_HUGEPAGE")
            self._write(self.data)
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        if hasattr(mmap, advice):
            with suppress(OSError):  # only a hint, which some kernels and locked pages refuse
                self._memory.madvise(getattr(mmap, advice))
