"""Computing an importance matrix from a text.

All the text passes through one layer before the next is touched. So the weights are read once, and
memory holds one layer and the residual stream, however large the model.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.cpu.program import RunningProgram, record
from pintpot.backends.cpu.weights import ImportanceTensor
from pintpot.chat.tokenizer.tokenizer import Tokenizer
from pintpot.core.ops import Floats, Model, Norm
from pintpot.core.step import EMBEDDED, Capacity, Span, pages_for
from pintpot.core.tensor import Tensor, materialized
from pintpot.core.text import decode_text, reading
from pintpot.errors import IF_DAMAGED, ModelError, SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import release_pages
from pintpot.formats.quants import to_floats
from pintpot.loader import load_model
from pintpot.models.families import gguf_order
from pintpot.plan.hardware.host import probe
from pintpot.quantize.imatrix import CHUNK_TOKENS, Imatrix, ImatrixEntry

DEFAULT_CHUNKS = 128
MIN_TOKENS = 32
_MAX_BYTES_PER_TOKEN = 16  # generous; it limits how much of the text is read

Tokens = NDArray[np.int32]


def read_chunks(path: Path, checkpoint: Checkpoint, model: Model, max_chunks: int) -> list[Tokens]:
    if checkpoint.vocabulary is None:
        raise ModelError(f"{checkpoint.path} has no tokenizer to read a text with. Use --imatrix.")
    tokenizer = Tokenizer(checkpoint.vocabulary, model.vocab_size)
    start, size = tokenizer.with_start([]), min(CHUNK_TOKENS, model.context_length)
    room = probe().available_ram // (4 * size * model.hidden_size)  # for chunks' residual streams
    max_chunks = min(max_chunks, room + 1)
    tokens = tokenizer.encode(
        _read_text(path, min(max_chunks * size * _MAX_BYTES_PER_TOKEN, 1 << 28))
    )
    if len(tokens) < MIN_TOKENS:
        raise SettingsError(
            f"{path} has {len(tokens)} tokens, too few to calibrate on. Give some tens of "
            "thousands, of the kinds of text that the model will see."
        )
    step = size - len(start)
    firsts = range(0, len(tokens) - MIN_TOKENS + 1, step)[:max_chunks]
    if len(firsts) > room:
        raise SettingsError(f"The free RAM holds {room:,} chunks of {path}. Lower --chunks.")
    return [np.array(start + tokens[first : first + step], np.int32) for first in firsts]


def _read_text(path: Path, max_bytes: int) -> str:
    with reading(path), path.open("rb") as file:
        data = file.read(max_bytes)
    text = decode_text(data, "replace")
    if "\0" in text[:4096]:
        raise SettingsError(
            f"{path} is not text. Unpack an archive first, and give an importance matrix to "
            "--imatrix."
        )
    return text.replace("\r\n", "\n")


def calibrate(
    checkpoint: Checkpoint,
    chunks: Sequence[Tokens],
    source: str,
    threads: int,
    advance: Callable[[int], None],
) -> Imatrix:
    observing = {
        name: ImportanceTensor.of(tensor)
        for name, tensor in checkpoint.tensors.items()
        if name.startswith("blk.") and len(tensor.shape) > 1
    }
    model = load_model(replace(checkpoint, tensors={**checkpoint.tensors, **observing}))
    table = checkpoint.tensors["token_embd.weight"]
    with materialized([table]):
        streams: list[Floats] = [model.begin(cast(Any, _Embedding(chunk))) for chunk in chunks]
    release_pages(table.data)

    for layer in range(len(model.mixers)):
        tensors = [t for name, t in checkpoint.tensors.items() if name.startswith(f"blk.{layer}.")]
        with materialized(tensors), closing(_Layer(model, layer, threads)) as program:
            for stream in streams:
                program.advance(stream)
                advance(1)
        for tensor in tensors:
            release_pages(tensor.data)

    matrices = {
        name: ImatrixEntry(seen.squares.astype(np.float32), seen.uses.astype(np.float32)[:, None])
        for name, seen in observing.items()
        if seen.uses.any()
    }
    if not model.pooling:
        matrices |= model.finish(cast(Any, _Head()), cast(Any, streams))

    for name, (squares, counts) in matrices.items():
        if not np.isfinite(squares).all():
            raise ModelError(f"{checkpoint.path} gives NaN before {name}. {IF_DAMAGED}")
        if (columns := gguf_order(checkpoint, name).columns) is not None:
            matrices[name] = ImatrixEntry(squares.take(columns, axis=1), counts)
    return Imatrix(source, [source], len(chunks), matrices)


class _Embedding:
    """Ops for `Model.begin`. The scale is applied here, as `_Layer` does not scale its input."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def embed(self, table: Tensor, scale: float = 1) -> Floats:
        return to_floats(table, self._tokens) * np.float32(scale)


class _Layer(RunningProgram):
    def __init__(self, model: Model, layer: int, threads: int) -> None:
        capacity = Capacity(pages_for(CHUNK_TOKENS), 1, CHUNK_TOKENS, 1, CHUNK_TOKENS)
        program, footprint = record(
            lambda ops: model.advance(ops, model.begin(ops), layer), capacity, threads
        )
        super().__init__(program, footprint, capacity, threads)

    def advance(self, stream: Floats) -> None:
        """Takes one chunk's residual stream through the layer, in place."""
        count, pages = len(stream), np.arange(self.capacity.pages, dtype=np.int32)
        span = Span(np.full(count, EMBEDDED, np.int32), 0, pages, 0, count, embeddings=stream)
        self._run([span], [(0, self._program.size())])
        stream[:] = self._result[:count]


class _Head:
    """Ops for `Model.finish`, which record the head's inputs and skip the logits."""

    def norm(self, streams: list[Floats], norm: Norm) -> list[Floats]:
        for x in streams:
            x *= norm.weight / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + norm.epsilon)
        return streams

    def project(self, streams: list[Floats], head: Tensor) -> list[dict[str, ImatrixEntry]]:
        squares = np.sum([np.square(x).sum(axis=0) for x in streams], axis=0)
        counts = np.full((1, 1), sum(map(len, streams)), np.float32)
        return [{head.name: ImatrixEntry(squares[None], counts)}]

    def soft_cap(self, logits: object, cap: float) -> None:
        pass
