"""Opening a model on the hub from its headers alone.

Each header is fetched by range request into a sparse file of the real size, which the usual
readers then open. So the model is checked as a download would be, and takes no disk space.
"""

import mmap
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pintpot.core.tensor import AnonymousMapping
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.header import MAX_HEADER_BYTES, GgufHeader, ShortHeaderError, parse_header
from pintpot.formats.hf.config import HfConfig
from pintpot.hub.companions import Companion
from pintpot.hub.download import RemoteFile, TransferError, read_range
from pintpot.hub.repository import RepoListing, model_path
from pintpot.loader.local import load_model, open_headers
from pintpot.models.families import family_of_config

# Later shards have short headers, and Qwen3.6's first has 11 MB.
_GGUF_READS = (1 << 20, 12 << 20, 32 << 20, MAX_HEADER_BYTES)

CHECKED_FROM_BYTES = 1 << 30  # a smaller model is soon downloaded, and checked then


class _NoRoomError(ModelError):
    """This machine cannot keep the sparse files."""


def read_remote_headers(listing: RepoListing, files: Sequence[RemoteFile]) -> Checkpoint:
    with sparse_folder(listing.repo) as folder:
        for file in files:
            write_sparse(listing, file, folder)
            if file.name == "config.json":  # a refusal now saves reading dozens of headers
                check_config(folder / file.name)
        checkpoint = open_headers(model_path(folder, files[0].name))
    return replace(checkpoint, path=listing.repo / checkpoint.path.relative_to(folder))


def check_config(path: Path) -> None:
    """Raise ModelError if config.json shows a model that pintpot cannot run."""
    family_of_config(HfConfig(path))


def check_headers(listing: RepoListing, files: Sequence[RemoteFile]) -> None:
    """Raise ModelError before a long download, if the headers show that the model cannot run."""
    if sum(file.size for file in files) >= CHECKED_FROM_BYTES:
        with suppress(_NoRoomError, TransferError):  # these say nothing about the model
            load_model(read_remote_headers(listing, files))


@contextmanager
def sparse_folder(repo: str) -> Iterator[Path]:
    """A folder for sparse copies, which error messages show as the repository's name."""
    if sys.platform == "win32":  # which would write out every zero
        raise _NoRoomError(
            f"On Windows, plan {repo} inside WSL2, or download it and plan the file."
        )
    with tempfile.TemporaryDirectory(prefix="pintpot-") as scratch:
        try:
            yield Path(scratch, repo)
        except ModelError as error:
            raise type(error)(str(error).replace(f"{scratch}/", "")) from error
        except OSError as error:
            raise _NoRoomError(
                f"Cannot keep the headers of {repo} in {scratch}: {error.strerror}. "
                "Set TMPDIR to a folder that can hold sparse files."
            ) from error


def companion_header(companion: Companion) -> tuple[Path, memoryview | None]:
    """A path and a buffer, as `open_headers` and `open_mmproj` take them.

    For a file still on the hub, the buffer is its header and then zeros, in untouched memory.
    Unlike a sparse file, that works on Windows.
    """
    if path := companion.find():
        return path, None
    listing = companion.listing
    assert listing is not None
    file, path = listing.files[companion.name], Path(listing.repo, companion.name)
    start, _ = _gguf_start(listing.url(file), file, path)
    try:
        memory = AnonymousMapping(-1, file.size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise ModelError(f"{path} is larger than this machine's memory. Choose another.") from None
    memory.write(start)
    return path, memoryview(memory)


def write_sparse(listing: RepoListing, file: RemoteFile, folder: Path) -> None:
    url, path = listing.url(file), folder / file.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as out:
        if path.suffix.lower() == ".gguf":
            start, header = _gguf_start(url, file, path)
            out.write(start)
            for tensor in header.tensors:
                if (tensor.name, tensor.type) == ("rope_freqs.weight", "F32"):  # divisors: not 0
                    out.seek(tensor.offset)
                    out.write(np.ones(min(tensor.shape[-1], 4096), np.float32).data)
        elif path.suffix == ".safetensors":
            length = int.from_bytes(_start(url, file, 8), "little")
            out.write(_start(url, file, 8 + length if length <= MAX_HEADER_BYTES else 8))
        else:
            out.write(_start(url, file, MAX_HEADER_BYTES))
        out.truncate(file.size)


def _gguf_start(url: str, file: RemoteFile, path: Path) -> tuple[bytes, GgufHeader]:
    data = b""
    for size in _GGUF_READS:
        end = min(size, file.size)
        data += read_range(url, len(data), end) if end else b""
        try:
            return data, parse_header(path, memoryview(data), file.size)
        except ShortHeaderError:
            if end == file.size:
                raise
    raise AssertionError("a header longer than the last read is refused as damaged")


def _start(url: str, file: RemoteFile, size: int) -> bytes:
    return read_range(url, 0, min(size, file.size)) if file.size else b""
