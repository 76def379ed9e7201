"""What the operations share while a step is recorded."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS, StepShape, Tables
from pintpot.backends.gpu.executor.commands import Arena, Buffer, Command, launch
from pintpot.backends.gpu.executor.sizes import operand_stride, power_of_two
from pintpot.backends.gpu.executor.weights import Store
from pintpot.backends.gpu.moe_offload.buffers import Offload
from pintpot.core.ops import Attention, DeltaNet
from pintpot.core.step import Capacity


class MtpCarry(NamedTuple):
    """An MTP layer's part of the slots, and of the host's memory."""

    rings: Buffer  # in slot 0
    length: int  # of a ring, in hidden states
    embedded: Buffer  # on the host: each row's embedding


class Resources:
    """One GPU's memory, as offsets."""

    def __init__(self, capacity: Capacity, tiling: Tiling) -> None:
        self.capacity, self.tiling = capacity, tiling
        self.store = Store(tiling)
        self.scratch = Arena("scratch")  # each recording starts it afresh
        self.fixed = Arena("fixed")
        self.host = Arena("host")  # pinned, so the GPU can reach it
        self.state: dict[Attention | DeltaNet, Buffer] = {}  # in page 0, or slot 0
        self.page_bytes = self.slot_bytes = 0
        self.offload: Offload | None = None
        self.carry: MtpCarry | None = None
        self._kept: dict[Hashable, Buffer] = {}

    def indices(self, key: Hashable, count: int) -> Buffer:
        """Room that nothing else overwrites, so that a profile can safely repeat any launch."""
        if key not in self._kept:
            self._kept[key] = self.fixed.take("i32", count)
        return self._kept[key]


class Rows(NamedTuple):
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


class Value(NamedTuple):
    """Float32 rows, or an operand: see `kernels/operands.py`."""

    buffer: Buffer
    rows: Rows
    width: int
    stride: int  # 0 for an operand
    block: int  # scratch space is reused after each add_*, so only the stream outlives one


class Recording:
    def __init__(self, resources: Resources, shape: StepShape) -> None:
        self.has, self.shape = resources, shape
        self.store, self.tiling, self.scratch = resources.store, resources.tiling, resources.scratch
        self.commands: list[Command] = []
        self.block = self.streamed_pieces = 0

        self.scratch.used = 0
        at = Tables.of(shape, resources.capacity)
        self.tables = self.scratch.take("i32", at.end)
        self.row_records, self.picks = self.tables.at(at.rows), self.tables.at(at.picks)
        self.spans, self.page_tables = self.tables.at(at.spans), self.tables.at(at.pages)
        self.long_spans = self.spans.at(shape.short_spans * tables.RECORD)
        self.tokens = Rows(shape.rows, self.tables, per_output=False)
        self.outputs = Rows(shape.outputs, self.tables.at(tables.OUTPUTS), per_output=True)

    def launch(self, name: str, grid: tuple[int, ...], **parameters: Any) -> None:
        if all(grid):
            self.commands.append(launch(name, grid, **parameters))

    def floats(self, rows: Rows, width: int, stride: int) -> Value:
        return Value(self.scratch.take("fp32", rows.room * stride), rows, width, stride, self.block)

    def operand(self, rows: Rows, width: int, each: int = 1) -> Value:
        """With room for `each` operands in a row."""
        if rows.short:
            buffer = self.scratch.take("fp32", rows.room * each * operand_stride(width))
        else:
            buffer = self.scratch.take("fp16", rows.room * each * width)
        return Value(buffer, rows, width, 0, self.block)
