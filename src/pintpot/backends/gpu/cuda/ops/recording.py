"""What the operations share while a step is recorded."""

from functools import cached_property
from typing import Any

from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.cuda.launch import fuse, launch
from pintpot.backends.gpu.cuda.sizes import operand_stride
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.cuda.weights import TiledWeights
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.executor.recording import RowCount, StepRecording, View
from pintpot.backends.gpu.sizes import cdiv
from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant

COUNTERS = 4096
"""For the parts of a step's fused launches. Once they run out, nothing more is fused."""


class Recording(StepRecording):
    def __init__(self, layout: MemoryLayout, shape: StepShape, tiling: Tiling) -> None:
        assert isinstance(layout.weights, TiledWeights)
        super().__init__(layout, shape)
        self.weights, self.tiling = layout.weights, tiling
        self.counters, self._counted = layout.indices("counters", COUNTERS), 0
        # The last fused launch, its parts, and for each the part that it waits for.
        self._fused: tuple[KernelLaunch | None, list[KernelLaunch], list[int]] = None, [], []
        self._is_open = False  # whether its last part is small, so that the next can join it

    def launch(self, name: str, grid: tuple[int, ...], **parameters: Any) -> None:
        if all(grid):
            self.commands.append(launch(name, grid, **parameters))

    def part(
        self, name: str, programs: int, small: bool = False, beside: bool = False, **parameters: Any
    ) -> None:
        """Launch a function that `kernels.fused` runs.

        It joins the last launch if that ended in a `small` part, which it then waits for, or if it
        can run `beside` that launch's last part.
        """
        if not programs:
            return
        last, parts, after = self._fused
        follows = self.commands and self.commands[-1] is last and (self._is_open or beside)
        if follows and self.tiling.fused and self._counted + len(parts) < COUNTERS:
            self.commands.pop()
            after = [*after, len(parts) - 1 if self._is_open else after[-1]]
        else:
            self._counted += cdiv(max(after, default=-1) + 1, 4) * 4  # aligned, so compiled once
            parts, after = [], [-1]
        parts = [*parts, launch(name, (programs,), **parameters)]
        self.commands.append(whole := fuse(parts, after, self.counters.at(self._counted)))
        self._fused, self._is_open = (whole, parts, after), small

    def end_launch(self) -> None:
        """Keeps the next part from joining the last."""
        self._is_open = False

    def elementwise(self, name: str, rows: RowCount, width: int, /, **parameters: Any) -> None:
        """A small part over every value of some rows, with BLOCK of them for each program."""
        size = rows.size * width
        block = self.tiling.batch(512 if rows.short else 1024, size, 1 << 18)
        self.part(name, cdiv(size, block), rows.short, BLOCK=block, **parameters)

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
        rec.part(
            "operands.rotate",
            cdiv(groups, batch),
            small=x.rows.short,
            x=x.buffer,
            out=out.buffer,
            rows=rows,
            WIDTH=x.width,
            GROUPS=batch,
            SHORT=x.rows.short,
        )
        return out
