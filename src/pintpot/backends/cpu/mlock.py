"""Keeps weights in RAM, for --mlock."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray


def lock(arrays: Iterable[NDArray[Any]]) -> None:
    """Read the arrays' pages in, and keep them in RAM until they are unmapped.

    Raises OSError, with none of them left locked, if the system refuses (see `ulimit -l`).
    """
    if os.name != "posix":
        raise OSError(errno.ENOSYS, "pintpot cannot lock memory on this system")
    libc = ctypes.CDLL(None, use_errno=True)
    asked = []
    for array in arrays:
        if array.size == 0:
            continue
        first, end = byte_bounds(array)
        first -= first % mmap.PAGESIZE
        asked.append((ctypes.c_void_p(first), ctypes.c_size_t(end - first)))
        if libc.mlock(*asked[-1]) != 0:
            code = ctypes.get_errno()
            for pages in asked:
                libc.munlock(*pages)
            raise OSError(code, os.strerror(code))
