"""A GGUF header parser that trusts nothing in the file.

    "GGUF"  u32 version  u64 tensor count  u64 key count
    each key:     string name, u32 value type, value
    each tensor:  string name, u32 rank, u64 sizes (fastest first), u32 type, u64 offset
    padding to the alignment, then the data that the offsets count from

A string is a u64 length and UTF-8. An array is a u32 value type, a u64 count and the values.
The gguf package's reader makes numpy arrays for each string, which takes seconds on a real file.
"""

import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pintpot.errors import ModelError
from pintpot.formats.files import damaged, stored_bytes, truncated
from pintpot.formats.gguf.strings import read_run
from pintpot.formats.quants import QUANT_TYPES, SHARED_IDS, TYPE_NAMES, describe_unsupported

# Far above any real file, and low enough that a wrong count costs a second or two at most.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
MAX_ARRAY_ITEMS = 1 << 22  # over the whole header
MAX_NESTING = 3
MAX_DIMENSION = (1 << 31) - 1

_WINDOW_BYTES = 1 << 17
_U32, _STRING, _ARRAY, _U64 = 4, 8, 9, 10
_SCALARS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]  # row-major
    offset: int  # from the start of the file


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # arrays of numbers are numpy arrays; other arrays are lists
    tensors: list[TensorInfo]
    value_spans: dict[str, slice]  # for each key, the bytes of its value's type and its value


class ShortHeaderError(ModelError):
    """The buffer ends before the header does."""


def parse_header(path: Path, buffer: memoryview, size: int | None = None) -> GgufHeader:
    """Checks that every tensor has a supported type, is aligned, and lies within the file.

    If `buffer` holds only the start of the file, pass the whole file's `size`.
    """
    _check_version(path, buffer)
    cursor = _Cursor(path, buffer, 8)
    tensor_count, key_count = cursor.scalar(_U64), cursor.scalar(_U64)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(path, f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata, spans = {}, {}
    for _ in range(key_count):
        key, at = cursor.string(), cursor.at
        if key in metadata:
            raise damaged(path, f"the key {key[:80]!r} appears twice")
        metadata[key] = cursor.value(cursor.scalar(_U32))
        spans[key] = slice(at, cursor.at)
    entries = [_tensor_entry(path, cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 8 or alignment & (alignment - 1):
        raise damaged(path, "its alignment is not a power of two from 8 up")
    start = -(-cursor.at // alignment) * alignment
    tensors = [replace(entry, offset=start + entry.offset) for _, entry in entries]
    size, ids = size or len(buffer), [ggml_id for ggml_id, _ in entries]
    for ggml_id in SHARED_IDS.keys() & ids:
        ours = [index for index, each in enumerate(ids) if each == ggml_id]
        kind = _type_by_size(path, ggml_id, tensors, ours, alignment, size)
        for index in ours:
            tensors[index] = replace(tensors[index], type=kind)
    _check_layout(path, tensors, start, alignment, size)
    return GgufHeader(metadata, tensors, spans)


def _check_version(path: Path, buffer: memoryview) -> None:
    if not b"GGUF".startswith(bytes(buffer[:4])):
        raise ModelError(
            f"{path} is not a GGUF file: it starts with {bytes(buffer[:8])!r}. "
            "Give a .gguf file or a folder of safetensors."
        )
    version = _Cursor(path, buffer, 4).scalar(_U32)
    if version in (2 << 24, 3 << 24):
        raise ModelError(f"{path} is a big-endian GGUF. Download the ordinary, little-endian one.")
    if version not in (2, 3):
        raise ModelError(
            f"{path} is GGUF version {version}, and pintpot reads versions 2 and 3. "
            "Download a current conversion of the model."
        )


def _tensor_entry(path: Path, cursor: "_Cursor") -> tuple[int, TensorInfo]:
    name, rank = cursor.string(), cursor.scalar(_U32)
    if len(name) > 255 or not name.isprintable():
        raise damaged(path, "its table of tensors is garbled")
    if not 1 <= rank <= 4:
        raise damaged(path, f"tensor {name} has {rank} dimensions")
    shape = tuple(reversed([cursor.scalar(_U64) for _ in range(rank)]))
    ggml_id, offset = cursor.scalar(_U32), cursor.scalar(_U64)
    if ggml_id not in TYPE_NAMES and ggml_id not in SHARED_IDS:
        raise ModelError(
            f"{path}: tensor {name} has {describe_unsupported(ggml_id)}. Download a quant made "
            "for mainline llama.cpp, such as UD-IQ4_XS or Q4_K_M."
        )
    kind = TYPE_NAMES.get(ggml_id) or SHARED_IDS[ggml_id][-1]  # until the sizes are known
    if not all(1 <= size <= MAX_DIMENSION for size in shape):
        raise damaged(path, f"tensor {name} has the shape {list(shape)}")
    if shape[-1] % QUANT_TYPES[kind].block_weights:
        raise damaged(path, f"tensor {name} has rows of {shape[-1]}, not whole {kind} blocks")
    return ggml_id, TensorInfo(name, kind, shape, offset)


def _type_by_size(
    path: Path, ggml_id: int, tensors: list[TensorInfo], ours: list[int], alignment: int, size: int
) -> str:
    """The one type whose size matches every tensor with this id. `ours` has their indices."""
    offsets = sorted(tensor.offset for tensor in tensors)
    following = dict(pairwise(offsets))

    def fits(kind: str, tensor: TensorInfo, cut_short: bool) -> bool:
        needed = stored_bytes(kind, tensor.shape)
        room = following.get(tensor.offset, size) - tensor.offset
        return room < needed + alignment and (
            room >= needed or (cut_short and tensor.offset not in following)
        )

    for cut_short in (False, True):  # a truncated file gets its own message later
        kinds = [
            kind
            for kind in SHARED_IDS[ggml_id]
            if all(fits(kind, tensors[index], cut_short) for index in ours)
        ]
        if len(kinds) == 1 or (kinds and cut_short):
            return kinds[0]
        if kinds:
            break
    raise ModelError(
        f"{path}: tensor {tensors[ours[0]].name} has type {ggml_id}, and the sizes of such tensors "
        f"do not show it to be {' or '.join(SHARED_IDS[ggml_id])}. The file is "
        "damaged or from another fork of llama.cpp. Use another quant."
    )


def _check_layout(
    path: Path, tensors: list[TensorInfo], start: int, alignment: int, size: int
) -> None:
    end = start
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset % alignment:
            raise damaged(path, f"tensor {tensor.name} is not aligned")
        if tensor.offset < end:
            raise damaged(path, f"tensor {tensor.name} overlaps another")
        end = tensor.offset + stored_bytes(tensor.type, tensor.shape)
        if end > 1 << 44:
            raise damaged(path, f"tensor {tensor.name} ends at byte {end:,}")
    if tensors and end > size:
        raise truncated(path, size, end)


class _Cursor:
    def __init__(self, path: Path, buffer: memoryview, at: int) -> None:
        self.path = path
        self.buffer = buffer[:MAX_HEADER_BYTES]
        self.at = at
        self.items_left = MAX_ARRAY_ITEMS

    def scalar(self, kind: int) -> Any:
        layout = _SCALARS[kind]
        return layout.unpack(self._take(layout.size))[0]

    def string(self) -> str:
        return str(self._take(self.scalar(_U64)), "utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(kind)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise damaged(self.path, f"its header has a value of unknown type {kind}")
        item, count = self.scalar(_U32), self.scalar(_U64)
        self.items_left -= count
        if self.items_left < 0 or depth >= MAX_NESTING:
            raise damaged(self.path, "an array in its header is too long or nested too deeply")
        if item in _SCALARS:
            layout = _SCALARS[item]
            return np.frombuffer(self._take(count * layout.size), layout.format).copy()
        if item == _STRING:
            return self._strings(count)
        return [self.value(item, depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while left := count - len(strings):
            run, size = read_run(self.buffer[self.at : self.at + _WINDOW_BYTES], left)
            self.at += size
            strings += run
            if size < _WINDOW_BYTES // 2:  # an odd string ended the run: get well past it
                strings += [self.string() for _ in range(min(left - len(run), 1024))]
        return strings

    def _take(self, size: int) -> memoryview:
        start, self.at = self.at, self.at + size
        if self.at > len(self.buffer):
            raise self._overrun(self.at)
        return self.buffer[start : self.at]

    def _overrun(self, end: int) -> ModelError:
        if end > MAX_HEADER_BYTES:
            return damaged(self.path, "a length in its header is impossibly large")
        return ShortHeaderError(
            f"{self.path} is truncated: it ends inside its header, after {len(self.buffer):,} "
            "bytes, so all the weights are missing. Resume the download, or download it again."
        )
