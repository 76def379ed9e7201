"""The format of a cache file: one page or one snapshot. Numbers are little-endian.

 8  "pintpot\\0"                              4  heat, float32 (snapshots)
 2  format version                           8  when it was last used, in requests
16  identity of the weights and back end     8  bytes of state
16  digest of the whole pages before it      4  CRC-32 of the state
 1  tokens in its own page                 256  those tokens, int32, padded with zeros
 1  tokens it can be rewound (snapshots)     4  CRC-32 of all the above
 1  its `SnapshotKind`, or 0 for a page         then the state, as the back end exported it

An MTP layer's state is at the end, and zeros may stand for it. So a file that was written with the
layer serves without it, and the other way round.
"""

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN
from pintpot.engine.prefix_cache.blocks import TOKEN_BYTES, Bytes, SnapshotKind, prefix_digest
from pintpot.formats.output_file import UNFINISHED, write_cache_file

VERSION = 1
MAGIC = b"pintpot\0"
PAGE, SNAPSHOT = ".page", ".snapshot"
SUFFIXES = PAGE, SNAPSHOT, UNFINISHED

_FIELDS = struct.Struct("<8sH16s16sBBBfQQI256s")
HEADER_BYTES = _FIELDS.size + 4


class DamagedError(Exception):
    """A file is not what was written, or not this model's."""


@dataclass(frozen=True)
class CacheHeader:
    parent: bytes
    tokens: bytes
    last_used: int
    kind: int = 0
    rewindable: int = 0
    heat: float = 0.0

    @property
    def name(self) -> str:
        return prefix_digest(self.parent, self.tokens).hex() + (SNAPSHOT if self.kind else PAGE)


def write(folder: Path, identity: bytes, header: CacheHeader, state: Bytes) -> None:
    """All or nothing, and readable by this user alone.

    Nothing is synced: a file that a power cut tears fails its checksum, and is only a miss.
    """
    fields = _FIELDS.pack(
        *(MAGIC, VERSION, identity, header.parent, len(header.tokens) // TOKEN_BYTES),
        *(header.rewindable, header.kind, header.heat, header.last_used),
        *(len(state), zlib.crc32(state.data), header.tokens),
    )
    write_cache_file(folder / header.name, fields + _checksum(fields), state.data)


def read_header(path: Path, identity: bytes) -> tuple[CacheHeader, int]:
    """With the bytes of its state, whose checksum is left until it is read.

    Raises DamagedError or OSError.
    """
    with path.open("rb", buffering=0) as file:
        header, size, _ = _parse(file, path, identity)
    return header, size


def read_state(path: Path, identity: bytes, state_bytes: int) -> Bytes:
    """Raises DamagedError or OSError."""
    with path.open("rb") as file:
        _, size, checksum = _parse(file, path, identity)
        state = np.empty(max(size, state_bytes), np.uint8)
        stored = state[:size].data
        if file.readinto(stored) != size or zlib.crc32(stored) != checksum:
            raise DamagedError("its contents fail their checksum")
    state[size:] = 0
    return state[:state_bytes]


def _parse(file: BinaryIO, path: Path, identity: bytes) -> tuple[CacheHeader, int, int]:
    raw = file.read(HEADER_BYTES)
    fields = raw[: _FIELDS.size]
    if len(raw) != HEADER_BYTES or raw[_FIELDS.size :] != _checksum(fields):
        raise DamagedError("its header fails its checksum")
    magic, version, owner, parent, count, back, kind, heat, used, size, checksum, tokens = (
        _FIELDS.unpack(fields)
    )
    if (magic, version, owner) != (MAGIC, VERSION, identity):
        raise DamagedError("it is from another model or version")
    if os.fstat(file.fileno()).st_size != HEADER_BYTES + size:
        raise DamagedError("it has the wrong length")
    possible = 0 < count <= PAGE_TOKENS and back <= SHORT_SPAN and kind <= sum(SnapshotKind)
    if not (possible and 0 <= heat <= 1):
        raise DamagedError("its header is impossible")
    header = CacheHeader(parent, tokens[: count * TOKEN_BYTES], used, kind, back, heat)
    if header.name != path.name:
        raise DamagedError("it holds another prompt")
    return header, size, checksum


def _checksum(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")
