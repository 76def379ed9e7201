"""The folder that downloads and saved prompts go to."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pintpot.errors import ModelError

QUIET_SECONDS = 2.0  # how long to wait for a lock before printing a notice


def cache_dir() -> Path:
    if chosen := os.environ.get("PINTPOT_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("pintpot", appauthor=False)


def prompts_dir() -> Path:
    """Users who share the cache folder, as a container and its host do, each get their own."""
    folder = cache_dir() / "prompts"
    with suppress(OSError):
        if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
            return folder.with_name(f"prompts-{os.getuid()}")
    return folder


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other pintpots from writing to it meanwhile."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            held = lock.acquire(timeout=QUIET_SECONDS)
        except Timeout:
            print(f"Waiting for another pintpot, which is writing to {folder}", file=sys.stderr)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise ModelError(
            f"Cannot write to {folder}: {error.strerror or error}. "
            "Set PINTPOT_CACHE to a folder that you can write to and that has room."
        ) from error


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ModelError(
            f"The model needs {needed / 1e9:.1f} GB more in {folder}, and {free / 1e9:.1f} GB is "
            "free. Make room, or set PINTPOT_CACHE to a folder on a larger disk."
        )
