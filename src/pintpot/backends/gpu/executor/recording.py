"""What recording a step means for every kernel set: its tables, its scratch space, its experts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pintpot.backends.gpu.commands import Buffer, Command, Copy, RecordEvent, WaitEvent
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import EXACT_ROWS, MATVEC_ROWS, StepShape, TableOffsets
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.moe_offload.buffers import HOST_ROWS, OffloadBuffers
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.backends.gpu.weights import copy_matrices
from pintpot.core.ops import Experts
from pintpot.core.tensor import Tensor


class RowCount(NamedTuple):
    size: int  # of the shape: the step may have fewer
    actual: Buffer  # the step's own count
    per_output: bool

    @property
    def short(self) -> bool:
        return self.size <= MATVEC_ROWS

    @property
    def room(self) -> int:
        """The matvec computes a power of two, whatever the spare rows hold."""
        return power_of_two(self.size) if self.short and self.size else self.size


class View(NamedTuple):
    """Float32 rows, or an operand in the kernel set's own form."""

    buffer: Buffer
    rows: RowCount
    width: int
    stride: int  # 0 for an operand
    block: int  # scratch space is reused after each add_*, so only the stream outlives one


class ExpertPlaces(NamedTuple):
    """Where one layer's routed experts are, in a step of some size."""

    offload: OffloadBuffers | None  # if they live in RAM
    by_host: OffloadBuffers | None  # and the CPU computes those that the cache lacks
    number: int  # among the layers in RAM
    places: Buffer  # of each expert in the stacks
    stacks: tuple[Buffer, ...] | None  # gates, ups and downs; None if they are streamed
    place_bytes: tuple[int, ...]  # between one place and the next, in each stack
    any_here: bool

    @property
    def staged_choices(self) -> Buffer | None:
        """Where the host learns the routing."""
        offload = self.offload
        return offload.choices.at(self.number * offload.rows * offload.used) if offload else None


class StepRecording:
    def __init__(self, layout: MemoryLayout, shape: StepShape) -> None:
        self.layout, self.shape = layout, shape
        self.scratch, self.capacity = layout.scratch, layout.capacity
        self.commands: list[Command] = []
        self.block = self._streamed_pieces = self._residual_end = 0
        self._residuals: set[Buffer] = set()

        self.scratch.used = 0
        at = TableOffsets.of(shape, layout.capacity)
        self.tables = self.scratch.take("i32", at.end)
        self.row_records, self.picks = self.tables.at(at.rows), self.tables.at(at.picks)
        self.spans, self.page_tables = self.tables.at(at.spans), self.tables.at(at.pages)
        self.long_spans = self.spans.at(shape.short_spans * tables.RECORD)
        self.tokens = RowCount(shape.rows, self.tables, per_output=False)
        self.outputs = RowCount(shape.outputs, self.tables.at(tables.OUTPUTS), per_output=True)

    def floats(self, rows: RowCount, width: int, stride: int) -> View:
        return View(self.scratch.take("fp32", rows.room * stride), rows, width, stride, self.block)

    def keep(self, residual: View) -> View:
        self._residuals.add(residual.buffer)
        self._residual_end = self.scratch.used
        return residual

    def end_block(self, total: View | None = None) -> None:
        """Frees the scratch space, unless `total` is a sum that the layer has yet to use."""
        if total is None or total.buffer in self._residuals:
            self.scratch.used = self._residual_end
            self.block += 1

    def is_alive(self, x: View) -> bool:
        return x.block == self.block or x.buffer in self._residuals

    def expert_places(self, experts: Experts, rows: RowCount) -> ExpertPlaces:
        weights, offload = self.layout.weights, self.layout.offload_of(experts)
        number, matrices = offload.numbers[experts] if offload else 0, experts.routed.matrices
        if offload and rows.size <= HOST_ROWS:
            pool, places = offload.pool_of[number], offload.places.at(number * offload.experts)
            cached = pool.stacks, pool.place_bytes, pool.size > 0
            return ExpertPlaces(offload, offload, number, places, *cached)
        stacks = None if offload else tuple(weights.tensors(stack) for stack in matrices)
        sizes = tuple(map(weights.stored_bytes, matrices))
        return ExpertPlaces(offload, None, number, weights.identity, stacks, sizes, True)

    def streamed(self, stack: Tensor, resident: Buffer | None) -> Iterator[tuple[int, int, Buffer]]:
        """(first expert, how many, their matrices). Each run stays until the next is asked for."""
        if resident:
            yield 0, stack.shape[0], resident
            return
        offload, weights = self.layout.offload, self.layout.weights
        assert offload
        most = cdiv(stack.shape[0], cdiv(stack.shape[0], offload.per_buffer(stack)))
        for first in range(0, stack.shape[0], most):
            run, index = stack.data[first:][:most], self._streamed_pieces % len(offload.buffers)
            buffer, read, filled = offload.buffers[index], f"read {index}", f"filled {index}"
            self._streamed_pieces += 1
            self.commands.append(WaitEvent(read, "copy"))
            self.commands += copy_matrices(buffer, run, "copy")
            self.commands += RecordEvent(filled, "copy"), WaitEvent(filled, "compute")
            if weights.repack_table(stack.type) is None:
                yield first, len(run), buffer
                self.commands.append(RecordEvent(read, "compute"))
            else:
                shape = len(run), *stack.shape[1:]
                self.commands.append(weights.repack(stack.type, shape, buffer, offload.repacked))
                self.commands.append(RecordEvent(read, "compute"))
                yield first, len(run), offload.repacked


class StreamRecorder(ABC):
    """The part of a `platform.Recorder` that only moves the residual stream."""

    def __init__(self, recording: StepRecording) -> None:
        self._recording, self.commands = recording, recording.commands

    @abstractmethod
    def gather(self, x: View, out: View) -> None:
        """Copy the outputs' rows."""

    def receive(self, source: Buffer, width: int) -> View:
        rec = self._recording
        x = rec.keep(rec.floats(rec.tokens, width, width))
        rec.commands.append(Copy(rec.tables, source, x.buffer.offset + 4 * rec.tokens.size * width))
        if offload := rec.layout.offload:
            size = 4 * len(offload.layers) * offload.experts
            rec.commands.append(Copy(offload.places, offload.host_places, size))
        return x

    def embed(self, table: Tensor, scale: float = 1) -> View:
        """Only for an MTP layer. The table stays in RAM, so the host has looked the rows up."""
        rec, width = self._recording, table.shape[1]
        assert rec.layout.mtp and scale == 1
        x = rec.floats(rec.tokens, width, width)
        rec.commands.append(Copy(x.buffer, rec.layout.mtp.embedded, 4 * rec.tokens.size * width))
        return x

    def outputs(self, x: View) -> View:
        rec = self._recording
        if rec.outputs.size == x.rows.size <= EXACT_ROWS:
            return x._replace(rows=rec.outputs)
        self.gather(x, outputs := rec.keep(rec.floats(rec.outputs, x.width, x.width)))
        return outputs

    def outputs_after(self, x: View, block: Callable[[View], None]) -> View:
        """Fewer rows may take other kernels, which round otherwise.

        Experts in RAM run once in a step, and their rounding goes by the cache anyway.
        """
        rec = self._recording
        if rec.outputs.size == x.rows.size <= EXACT_ROWS:
            block(x)
            return self.outputs(x)
        outputs = rec.keep(rec.floats(rec.outputs, x.width, x.width))
        if self.rounds_alike(x.rows, rec.outputs) or (
            rec.layout.offload and rec.layout.offload.drafts
        ):
            block(x)
            self.gather(x, outputs)
        else:
            self.gather(x, outputs)
            block(outputs)
            block(x)
        return outputs

    def rounds_alike(self, rows: RowCount, outputs: RowCount) -> bool:
        return rows.size == outputs.size or rows.short
