"""Writing output files atomically: they appear whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pintpot.errors import SettingsError

UNFINISHED = ".unfinished"


def check_target(path: Path, size: int, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an unusable or unsafe output path now, before the work is done."""
    folder = _real(path).parent
    try:
        if not folder.is_dir():
            raise SettingsError(f"There is no folder {folder}. Make it, or write somewhere else.")
        if path.exists():
            if not path.is_file():
                raise SettingsError(f"{path} is not a file. Give the name of the file to write.")
            if any(each.exists() and path.samefile(each) for each in inputs):
                raise SettingsError(f"{path} is one of the inputs. Give the output another name.")
            if not overwrite:
                raise SettingsError(f"{path} exists. Choose another name, or add --force.")
        if not os.access(folder, os.W_OK):
            raise SettingsError(f"Cannot write in {folder}. Choose a folder that you may write in.")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
    if size > free:
        raise SettingsError(
            f"{path} needs {size / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free. "
            "Make room, or write to another disk."
        )


@contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """On Linux the file has no name until it is whole, so even a kill leaves nothing behind."""
    target = _real(path)
    partial = target.with_name(f".pintpot-{secrets.token_hex(4)}.part")
    try:
        nameless = _nameless_file(target.parent)
        with nameless or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # Python follows the link only if it is given some folder's descriptor
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        if target.exists() and not overwrite:
            kept = partial.rename(target.with_stem(f"{target.stem}-{secrets.token_hex(4)}"))
            raise SettingsError(f"{path} appeared meanwhile, so the result is in {kept}.")
        partial.replace(target)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {path}: {error.strerror}. Nothing was changed. Check the disk and its "
            "free space."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_cache_file(path: Path, *parts: bytes | memoryview) -> None:
    """Readable by this user alone, and not synced to the disk. Raises OSError."""
    descriptor, unfinished = tempfile.mkstemp(UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
        os.replace(unfinished, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(unfinished)
        raise


def _nameless_file(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # not every file system has them
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
