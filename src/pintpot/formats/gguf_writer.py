"""Writing a GGUF, a piece of a tensor at a time. gguf_header.py draws the layout.

The gguf package's writer needs each tensor whole, and cannot copy a key without parsing it.
"""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import stored_bytes
from pintpot.formats.gguf_metadata import Metadata, model_metadata, pack_string
from pintpot.formats.gguf_order import gguf_order
from pintpot.formats.quants import QUANT_TYPES, dequantize

_ALIGNMENT = 32
_ROWS_AT_ONCE = 256  # keeps the float32 copies in the CPU's cache


class Entry(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return stored_bytes(self.type, self.shape)


class GgufLayout:
    """A file's header and size, before any of it is written."""

    def __init__(self, metadata: Metadata, entries: Sequence[Entry]) -> None:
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


def write_llama_q8_0(checkpoint: Checkpoint, path: Path) -> None:
    """The demo model, by llama.cpp's own rounding."""
    assert checkpoint.architecture == "llama" and checkpoint.row_order == "hf"

    def pieces(entry: Entry) -> Iterable[NDArray[Any]]:
        tensor, order = checkpoint.tensors[entry.name], gguf_order(checkpoint, entry.name).rows
        if entry.type == "F32":
            return [dequantize(tensor.data, tensor.type)]
        data = tensor.data if order is None else tensor.data[order]
        return (
            gguf.quantize(dequantize(rows, tensor.type), gguf.GGMLQuantizationType.Q8_0)
            for rows in np.array_split(data, -(-len(data) // _ROWS_AT_ONCE))
        )

    entries = [
        Entry(t.name, "Q8_0" if len(t.shape) == 2 and t.shape[1] % 32 == 0 else "F32", t.shape)
        for t in checkpoint.tensors.values()
    ]
    metadata = model_metadata(checkpoint, int(gguf.LlamaFileType.MOSTLY_Q8_0))
    with path.open("wb") as file:
        GgufLayout(metadata, entries).write(file, map(pieces, entries))
