"""Streaming a checkpoint into a GGUF: each thread encodes a few rows at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import materialized
from pintpot.errors import IF_DAMAGED, ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import release_pages
from pintpot.formats.gguf.metadata import model_metadata
from pintpot.formats.gguf.writer import GgufWriter, TensorEntry
from pintpot.formats.quants import FLOAT_TYPES, to_floats
from pintpot.models.families import gguf_order
from pintpot.quantize.encode import BadWeightError, encode
from pintpot.quantize.imatrix import Imatrix
from pintpot.quantize.mix import QuantMix

MAX_THREADS = 64  # each holds about 10 MiB
_PIECE_WEIGHTS = 1 << 19
_PIECES_MAPPED = 32
_ROW_MULTIPLE = 16  # the encoders take a row in each lane of a vector

Piece = NDArray[np.uint8]


def make_writer(
    checkpoint: Checkpoint, mix: QuantMix, imatrix: Imatrix | None = None
) -> GgufWriter:
    metadata = model_metadata(checkpoint, mix.file_type)
    if imatrix:
        metadata = {k: v for k, v in metadata.items() if not k.startswith("quantize.imatrix.")}
        metadata |= imatrix.provenance()
    return GgufWriter(metadata, mix.entries)


def convert(
    checkpoint: Checkpoint,
    writer: GgufWriter,
    file: BinaryIO,
    imatrix: Imatrix | None,
    threads: int,
    advance: Callable[[int], None],
) -> None:
    """`advance` is called with the size of each piece that is written."""
    threads = min(threads, MAX_THREADS)

    def pieces(entry: TensorEntry) -> Iterator[Piece]:
        tensor = checkpoint.tensors[entry.name]
        with materialized([tensor]):
            done = _in_order(pool, _tasks(checkpoint, entry, imatrix), 2 * threads)
            for count, piece in enumerate(done, 1):
                yield piece
                advance(piece.size)
                if count % _PIECES_MAPPED == 0:
                    release_pages(tensor.data)  # all of it: a read maps its neighbours in again
        release_pages(tensor.data)

    with ThreadPoolExecutor(threads) as pool:
        writer.write(file, map(pieces, writer.entries))


def _in_order(pool: Executor, tasks: Iterator[Callable[[], Piece]], ahead: int) -> Iterator[Piece]:
    running: deque[Future[Piece]] = deque()
    for task in tasks:
        running.append(pool.submit(task))
        if len(running) > ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _tasks(
    checkpoint: Checkpoint, entry: TensorEntry, imatrix: Imatrix | None
) -> Iterator[Callable[[], Piece]]:
    tensor, order = checkpoint.tensors[entry.name], gguf_order(checkpoint, entry.name)
    costs = imatrix.costs(entry.name, entry.shape) if imatrix else None
    # Encoding the same type again could only add error.
    as_stored = entry.type == tensor.type and entry.type not in FLOAT_TYPES and not tensor.scales

    def make(index: tuple[Any, ...], cost: NDArray[np.float32] | None) -> Piece:
        try:
            if as_stored and order.columns is None:
                return np.array(tensor.data[index])
            with np.errstate(all="ignore"):
                rows = to_floats(tensor, *index).reshape(-1, entry.shape[-1])
            moved = rows if order.columns is None else rows.take(order.columns, axis=1)
            return encode(moved, entry.type, cost)
        except BadWeightError:
            raise ModelError(
                f"{checkpoint.path} is damaged: {entry.name} holds NaN, or a weight too large for "
                f"{entry.type}. {IF_DAMAGED}"
            ) from None

    if len(entry.shape) == 1:
        yield partial(make, (), None)
        return
    *stack, height, width = entry.shape
    step = max(1, _PIECE_WEIGHTS // width // _ROW_MULTIPLE) * _ROW_MULTIPLE
    for number, matrix in enumerate(np.ndindex(*stack)):
        for top in range(0, height, step):
            rows = slice(top, top + step) if order.rows is None else order.rows[top : top + step]
            yield partial(make, (*matrix, rows), None if costs is None else costs[number])
