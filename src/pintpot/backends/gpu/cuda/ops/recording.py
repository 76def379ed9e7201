"""What the operations share while a step is recorded."""

from functools import cached_property
from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer, Command
from pintpot.backends.gpu.cuda.launch import launch
from pintpot.backends.gpu.cuda.sizes import operand_stride
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.cuda.weights import TiledWeights
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS, StepShape, TableOffsets
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant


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
    """Float32 rows, or an operand: see `kernels/operands.py`."""

    buffer: Buffer
    rows: RowCount
    width: int
    stride: int  # 0 for an operand
    block: int  # scratch space is reused after each add_*, so only the stream outlives one


class Recording:
    def __init__(self, layout: MemoryLayout, shape: StepShape, tiling: Tiling) -> None:
        assert isinstance(layout.weights, TiledWeights)
        self.layout, self.shape, self.tiling = layout, shape, tiling
        self.weights, self.scratch, self.capacity = layout.weights, layout.scratch, layout.capacity
        self.commands: list[Command] = []
        self.block = self.streamed_pieces = 0

        self.scratch.used = 0
        at = TableOffsets.of(shape, layout.capacity)
        self.tables = self.scratch.take("i32", at.end)
        self.row_records, self.picks = self.tables.at(at.rows), self.tables.at(at.picks)
        self.spans, self.page_tables = self.tables.at(at.spans), self.tables.at(at.pages)
        self.long_spans = self.spans.at(shape.short_spans * tables.RECORD)
        self.tokens = RowCount(shape.rows, self.tables, per_output=False)
        self.outputs = RowCount(shape.outputs, self.tables.at(tables.OUTPUTS), per_output=True)

    def launch(self, name: str, grid: tuple[int, ...], **parameters: Any) -> None:
        if all(grid):
            self.commands.append(launch(name, grid, **parameters))

    def elementwise(self, name: str, size: int, block: int, **parameters: Any) -> None:
        """Launch over `size` values, with BLOCK of them for each program."""
        block = self.tiling.batch(block, size, 1 << 18)
        self.launch(name, (cdiv(size, block),), BLOCK=block, **parameters)

    def floats(self, rows: RowCount, width: int, stride: int) -> View:
        return View(self.scratch.take("fp32", rows.room * stride), rows, width, stride, self.block)

    def operand(self, rows: RowCount, width: int, each: int = 1) -> View:
        """With room for `each` operands in a row."""
        if rows.short:
            buffer = self.scratch.take("fp32", rows.room * each * operand_stride(width))
        else:
            buffer = self.scratch.take("fp16", rows.room * each * width)
        return View(buffer, rows, width, 0, self.block)


class MatmulInput:
    """An operand in the basis that each matrix reads. It is rotated at most once."""

    def __init__(self, rec: Recording, plain: View, each: int = 1) -> None:
        """With `each` operands for each of the step's rows."""
        self._rec, self.plain, self._each = rec, plain, each

    def for_any(self, *matrices: Tensor) -> View:
        """Rotated, if any of them wants that."""
        wanted = any(matrix.type in turboquant.LEVELS for matrix in matrices)
        return self._rotated if wanted else self.plain

    @cached_property
    def _rotated(self) -> View:
        rec, x = self._rec, self.plain
        out, rows = rec.operand(x.rows, x.width, self._each), x.rows.size * self._each
        groups = rows * x.width // 32
        batch = max(rec.tiling.batch(16 if x.rows.short else 64, groups, 8192), 16)
        rec.launch(
            "operands.rotate",
            (cdiv(groups, batch),),
            x=x.buffer,
            out=out.buffer,
            rows=rows,
            WIDTH=x.width,
            GROUPS=batch,
            SHORT=x.rows.short,
        )
        return out
