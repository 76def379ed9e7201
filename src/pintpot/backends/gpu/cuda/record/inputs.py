"""An operand in the basis that each matrix reads."""

from functools import cached_property

from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.executor.sizes import blocks_of
from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant


class Input:
    """It is rotated once, when the first TurboQuant matrix asks."""

    def __init__(self, to: Recording, plain: Value, each: int = 1) -> None:
        """With `each` operands for each of the step's rows."""
        self._to, self.plain, self._each = to, plain, each

    def for_any(self, *matrices: Tensor) -> Value:
        """Rotated, if any of them wants that."""
        wanted = any(matrix.type in turboquant.LEVELS for matrix in matrices)
        return self._rotated if wanted else self.plain

    @cached_property
    def _rotated(self) -> Value:
        to, x = self._to, self.plain
        out, rows = to.operand(x.rows, x.width, self._each), x.rows.size * self._each
        groups = rows * x.width // 32
        batch = max(to.tiling.batch(16 if x.rows.short else 64, groups, 8192), 16)
        to.launch(
            "operands.rotate",
            (blocks_of(groups, batch),),
            x=x.buffer,
            out=out.buffer,
            rows=rows,
            WIDTH=x.width,
            GROUPS=batch,
            SHORT=x.rows.short,
        )
        return out
