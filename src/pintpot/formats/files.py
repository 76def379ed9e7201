"""Mapping weights files, managing their pages, and the errors for bad files."""

import math
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import AnonymousMapping, Tensor
from pintpot.errors import IF_DAMAGED, ModelError, SettingsError
from pintpot.formats.mapped_file import FileMapping, MappedFile
from pintpot.formats.quants import FLOAT_TYPES, QUANT_TYPES, dequantize


def load_file(path: Path, mapped: bool = True) -> memoryview:
    """The file's bytes, read-only and page-aligned: mapped in place, or else read into memory."""
    try:
        if not path.is_file():  # opening a pipe would block
            raise ModelError(f"{path} is missing, or is not a file. Check the path.")
        with path.open("rb") as file:
            _refuse_bad_download(path, file.read(512))
            if mapped:
                mapping = FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
                mapping.file = MappedFile(path, file.fileno(), mapping)
                return memoryview(mapping)
            return _read_all(path, file)
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror}. Check the file's permissions and its disk."
        ) from error


def _read_all(path: Path, file: BinaryIO) -> memoryview:
    import psutil

    size, free = os.fstat(file.fileno()).st_size, psutil.virtual_memory().available
    if size > free:
        raise SettingsError(
            f"--no-mmap needs {size / 2**30:.1f} GiB of memory for {path.name}, and "
            f"{free / 2**30:.1f} GiB is free. Leave out --no-mmap, or use a smaller quant."
        )
    memory = mmap.mmap(-1, size)
    file.seek(0)
    while chunk := file.read(min(1 << 22, size - memory.tell())):
        memory.write(chunk)
    return memoryview(memory)[: memory.tell()].toreadonly()


def backing_files(tensors: Iterable[Tensor]) -> tuple[MappedFile, ...]:
    """The mapped files that these tensors are views of. A copied tensor has none."""
    owners = (_owner_of(tensor.data) for tensor in tensors)
    return tuple(dict.fromkeys(each.file for each in owners if isinstance(each, FileMapping)))


def _owner_of(data: NDArray[np.uint8]) -> object:
    owner: object = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def _mapping_of(data: NDArray[np.uint8]) -> mmap.mmap | None:
    """The mapping that holds `data`, if it supports madvise and can reload dropped pages."""
    owner = _owner_of(data)
    if isinstance(owner, AnonymousMapping) or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    return owner if isinstance(owner, mmap.mmap) else None


@contextmanager
def random_access(samples: Iterable[NDArray[np.uint8]]) -> Iterator[None]:
    """Turns off read-ahead for the files that hold `samples`, and drops their pages afterwards."""
    mappings = [each for each in map(_mapping_of, samples) if each is not None]

    def advise(advice: int) -> None:
        for mapping in mappings:
            with suppress(OSError):
                mapping.madvise(advice)

    if mappings:
        advise(mmap.MADV_RANDOM)
    yield
    if mappings:
        advise(mmap.MADV_NORMAL)
        advise(mmap.MADV_DONTNEED)


def release_pages(data: NDArray[np.uint8]) -> None:
    """Drop mapped weights from this process's resident memory. Reading them brings them back."""
    if (owner := _mapping_of(data)) is not None:
        origin = np.frombuffer(owner, np.uint8).ctypes.data
        low, high = (address - origin for address in np.lib.array_utils.byte_bounds(data))
        low -= low % mmap.PAGESIZE
        with suppress(OSError):  # locked pages stay
            owner.madvise(mmap.MADV_DONTNEED, low, high - low)


def copy_to_ram(tensor: Tensor) -> Tensor:
    """A page-aligned copy that no longer depends on the file."""
    if tensor.lazy:
        tensor.lazy.acquire()
        return tensor
    data = np.frombuffer(mmap.mmap(-1, tensor.data.nbytes), np.uint8).reshape(tensor.data.shape)
    data[...] = tensor.data
    data.flags.writeable = False
    release_pages(tensor.data)
    return replace(tensor, data=data, bias=None if tensor.bias is None else tensor.bias.copy())


def _refuse_bad_download(path: Path, head: bytes) -> None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise ModelError(f"{path} is empty: its download failed. Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository, "
            "or let pintpot download the model: -m owner/repo:QUANT."
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise ModelError(
            f"{path} is an HTML page, not a model. Put /resolve/ in place of /blob/ in the "
            "address that it came from, or let pintpot download it: -m owner/repo:QUANT."
        )


def damaged(path: Path, what: str) -> ModelError:
    return ModelError(f"{path} is damaged: {what}. {IF_DAMAGED}")


def unsupported(path: Path, feature: str) -> ModelError:
    return ModelError(f"{path} uses {feature}, which pintpot does not run. Use a model without it.")


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is truncated: it has {size:,} of {needed:,} bytes, so {needed - size:,} are "
        "missing. Resume the download, or download it again."
    )


def read_scales(path: Path, scale: Tensor) -> NDArray[np.float32]:
    if scale.type not in FLOAT_TYPES:
        raise damaged(path, f"{scale.name} is {scale.type}, not floats")
    values = dequantize(scale.data, scale.type)
    if not np.isfinite(values).all():
        raise damaged(path, f"{scale.name} holds NaN or infinity")
    return values


def stored_bytes(type: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) * QUANT_TYPES[type].row_bytes(shape[-1])
