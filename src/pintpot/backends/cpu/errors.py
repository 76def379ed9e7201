"""Turns the native code's exceptions into errors that tell the user what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

from pintpot.errors import ModelError, SettingsError


@contextmanager
def model_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(
            f"The CPU kernels cannot run this model: {error}. If the file is not damaged, "
            "--device reference may run it, slowly."
        ) from None


@contextmanager
def resource_errors(arena_bytes: int, threads: int) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise SettingsError(
            f"The system refused {arena_bytes / 2**30:.1f} GiB for the cache and buffers. "
            "Lower -c, or raise this process's memory limit (ulimit -v)."
        ) from None
    except RuntimeError as error:
        raise SettingsError(f"Cannot start {threads} threads ({error}). Lower -t.") from None
