"""Writing a GGUF, a piece of a tensor at a time. header.py shows the layout.

The gguf package's writer needs each tensor whole, and cannot copy a key without parsing it.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.files import stored_bytes
from pintpot.formats.gguf.metadata import Metadata, pack_string
from pintpot.formats.quants import QUANT_TYPES

_ALIGNMENT = 32


class TensorEntry(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return stored_bytes(self.type, self.shape)


class GgufWriter:
    """Packs the header at once, so that the file's size is known before any of it is written."""

    def __init__(self, metadata: Metadata, entries: Sequence[TensorEntry]) -> None:
        self.entries = entries
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
        parts += [pack_string(key) + value for key, value in metadata.items()]
        offset = 0
        for entry in entries:
            rank, ggml_id = len(entry.shape), QUANT_TYPES[entry.type].ggml_id
            place = struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), ggml_id, offset)
            parts += pack_string(entry.name), place
            offset += entry.bytes + -entry.bytes % _ALIGNMENT
        header = b"".join(parts)
        self._header = header + bytes(-len(header) % _ALIGNMENT)
        self.file_bytes = len(self._header) + offset

    def write(self, file: BinaryIO, tensors: Iterable[Iterable[NDArray[Any]]]) -> None:
        """`tensors` gives each entry's data, in pieces."""
        file.write(self._header)
        for entry, pieces in zip(self.entries, tensors, strict=True):
            written = sum(file.write(np.ascontiguousarray(piece).data) for piece in pieces)
            assert written == entry.bytes, entry
            file.write(bytes(-written % _ALIGNMENT))
