"""Resumable downloads of single files.

huggingface_hub discards a partial file when its process ends, which costs too much at 17 GB.
"""

import hashlib
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.hub.http_errors import explain_status

RETRY_SECONDS = (0.0, 1.0, 2.0, 4.0, 8.0)  # waits between attempts that bring no new bytes
MAX_RANGE_BYTES = 10**10  # the hub sends no file of over 50 GB in one response


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    version: str  # changes when the content does
    sha256: str | None  # the hub knows it for large files


class TransferError(ModelError):
    """The hub would not or could not send a file."""


class _InterruptedError(Exception):
    """The network failed in a way that trying again may cure."""


class _RateLimitError(_InterruptedError):
    """HTTP 429. Its message is shown to the user."""


def partial_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def downloaded_bytes(target: Path) -> int:
    return next((p.stat().st_size for p in (target, partial_path(target)) if p.exists()), 0)


def download(url: str, file: RemoteFile, target: Path, show: Callable[[int], None]) -> None:
    """`target` appears only once it is whole. `show` gets the bytes downloaded so far."""
    partial = partial_path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures, furthest = 0, downloaded_bytes(target)
    while (done := downloaded_bytes(target)) < file.size:
        show(done)
        try:
            _append(url, file.size, partial, show)
        except _InterruptedError as error:
            done = downloaded_bytes(target)
            failures, furthest = 0 if done > furthest else failures + 1, max(furthest, done)
            if failures >= len(RETRY_SECONDS):
                raise ModelError(
                    f"The download of {file.name} stopped at {done:,} of {file.size:,} bytes, and "
                    f"will resume from there. {_advice(error)}"
                ) from error
            time.sleep(RETRY_SECONDS[failures])
    if done != file.size or (file.sha256 is not None and _sha256(partial) != file.sha256):
        partial.unlink()
        raise ModelError(
            f"{file.name} arrived damaged: it does not match the hub's checksum. "
            "It is not kept. Check any proxy or mirror, and run the same command."
        )
    os.replace(partial, target)


def _append(url: str, size: int, partial: Path, show: Callable[[int], None]) -> None:
    start = partial.stat().st_size
    end = min(size, start + MAX_RANGE_BYTES)
    with partial.open("r+b") as out:
        for offset, chunk in _chunks(url, start, end if end < size else None):
            out.seek(offset)
            out.write(chunk)
            show(out.tell())
            if out.tell() > size:
                break
    if partial.stat().st_size < end:
        raise _InterruptedError("the connection closed early")


def read_range(url: str, start: int, end: int) -> bytes:
    """Bytes [start, end) of a remote file."""
    data = bytearray()
    for wait in RETRY_SECONDS[:3]:
        time.sleep(wait)
        problem = _InterruptedError("the connection closed early")
        try:
            with closing(_chunks(url, start + len(data), end)) as chunks:
                for offset, chunk in chunks:
                    data += chunk[start + len(data) - offset :]
                    if start + len(data) >= end:
                        return bytes(data[: end - start])
        except _InterruptedError as error:
            problem = error
    raise TransferError(f"Cannot read {url}. {_advice(problem)}")


def _advice(error: _InterruptedError) -> str:
    if isinstance(error, _RateLimitError):
        return str(error)
    return f"Check the connection ({error}), and run the same command."


def _chunks(url: str, start: int, end: int | None) -> Generator[tuple[int, bytes], None, None]:
    """The file from `start` on, each piece with its offset. The server may go past `end`."""
    from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    if start or end:
        headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"
    try:
        with get_session().stream(
            "GET", url, headers=headers, timeout=60, follow_redirects=True
        ) as response:
            status, answer = response.status_code, response.headers
            if status in (200, 206):
                offset = start if status == 206 else 0  # some mirrors ignore Range
                for chunk in response.iter_bytes():
                    yield offset, chunk
                    offset += len(chunk)
                return
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        raise _InterruptedError(error) from error
    if status == 408 or status >= 500:
        raise _InterruptedError(f"HTTP {status}")
    raise (_RateLimitError if status == 429 else TransferError)(explain_status(url, status, answer))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
