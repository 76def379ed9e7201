"""The last GPU's sampling, as it is laid out and recorded.

A shape's `sampling` is its turn. Turn 1 takes its tokens from the host. Steps that follow another
take turns 2 and 3, each with its own part of the host's memory: the host fills one while the GPU
may still be using the other.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.executor.batch import StepShape, TableOffsets
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.executor.platform import SamplingRecorder
from pintpot.backends.gpu.executor.selections import RESULT, selections_size
from pintpot.backends.gpu.sizes import row_stride
from pintpot.core.ops import Model
from pintpot.core.tensor import Tensor
from pintpot.core.trace import LayerTrace
from pintpot.formats import turboquant

FIRST_TURN, FOLLOWING_TURNS = 1, (2, 3)

MAX_FOLLOWING_ROWS = 8
"""Larger steps are padded, and a row of padding has no guess to embed."""

EMBEDDINGS = Buffer("embeddings", 0, "u8")
"""An arena in pinned RAM. A step reads a few kilobytes of it, so it is not worth any VRAM."""


class Turn(NamedTuple):
    inputs: Buffer
    selections: Buffer
    results: Buffer


@dataclass
class _Embedding(LayerTrace):
    scale: float = 1

    def embed(self, table: Tensor, scale: float = 1) -> None:
        super().embed(table)
        self.scale = scale


class SamplingPass:
    def __init__(self, model: Model, layout: MemoryLayout, inputs: Buffer, overlaps: bool) -> None:
        """With `overlaps`, steps may follow each other. This GPU must then have every layer."""
        capacity, host, embedding, head = layout.capacity, layout.host, _Embedding(), LayerTrace()
        model.begin(embedding)
        model.finish(head, None)
        (self.table,), self._scale = embedding.dense, embedding.scale
        self._weights, self._tied = layout.weights, self.table in head.dense

        outputs = capacity.step_outputs
        size = selections_size(outputs, capacity.step_spans)
        self._selections = layout.fixed.take("i32", size)
        self.results = layout.fixed.take("i32", outputs * RESULT)
        self.turns = {
            FIRST_TURN: Turn(inputs, host.take("i32", size), host.take("i32", outputs * RESULT))
        }

        # The host has a part in every step with experts in RAM, and drafts between those with MTP.
        alone = overlaps and not (layout.offload or model.mtp)
        plain = not (self.table.scales or self.table.type in turboquant.LEVELS)
        most = min(MAX_FOLLOWING_ROWS, capacity.step_spans, capacity.step_tokens, outputs)
        self.following_rows = rows = most if alone and plain else 0
        self.table_bytes = self._weights.stored_bytes(self.table) if rows and not self._tied else 0
        if self.table_bytes:
            self._weights.repack_table(self.table.type)
        self.logits: dict[StepShape, Buffer] = {}  # where each recorded step leaves them
        self._row_bytes = 4 * row_stride(model.vocab_size)
        # A step overwrites the logits of the one that it follows, which a grammar may yet need.
        self.saved_logits = layout.fixed.take("fp32", rows * self._row_bytes // 4)
        tables = TableOffsets.of(following_shape(rows), capacity).end
        sizes = tables + rows * model.hidden_size, selections_size(rows, rows), rows * RESULT
        for turn in FOLLOWING_TURNS if rows else ():
            self.turns[turn] = Turn(*(host.take("i32", size) for size in sizes))

    def shapes(self) -> list[StepShape]:
        """Enough to name every kernel. The last is the step that decodes one request."""
        first = following_shape(1)._replace(sampling=FIRST_TURN)
        return [first, following_shape(1)] if self.following_rows else [first]

    def receive(self, ops: SamplingRecorder, shape: StepShape) -> Any:
        turn, size = self.turns[shape.sampling], selections_size(shape.outputs, shape.spans)
        # First, because a copy between two kernels would hold both up.
        ops.commands.append(Copy(self._selections, turn.selections, 4 * size))
        x = ops.receive(turn.inputs, self.table.shape[1])
        if shape.sampling != FIRST_TURN:
            place = self._weights.tensors(self.table) if self._tied else EMBEDDINGS
            ops.embed_guesses(x, self.results, place, self.table.type, self._scale)
        return x

    def send(self, ops: SamplingRecorder, shape: StepShape, logits: Any) -> None:
        place = self.logits[shape] = ops.sample(logits, self._selections, self.results)
        target = self.turns[shape.sampling].results
        ops.commands.append(Copy(target, self.results, 4 * shape.outputs * RESULT))
        if shape.sampling != FIRST_TURN:  # the step before it had the same rows, in the same place
            ops.commands.insert(0, Copy(self.saved_logits, place, shape.outputs * self._row_bytes))


def following_shape(rows: int) -> StepShape:
    return StepShape(rows, rows, rows, 2, 0, sampling=FOLLOWING_TURNS[0])
