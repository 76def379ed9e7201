"""What the operations share while a step is recorded."""

import math
from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.executor.recording import StepRecording, View
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan.launch import launch
from pintpot.backends.gpu.vulkan.weights import ShaderWeights
from pintpot.core.ops import Glu, Norm

PLAIN, NORMED, GATED, HEAD_NORMED = range(4)


class Source(NamedTuple):
    """Rows that are computed only as they are read: see `shaders/sources.glsl`."""

    x: View
    kind: int = PLAIN
    other: View | None = None
    norm: Norm | None = None
    glu: Glu | None = None

    @property
    def constants(self) -> dict[str, Any]:
        constants: dict[str, Any] = {"SOURCE": self.kind} | glu_constants(self.glu)
        if self.norm:
            constants["EPSILON"] = self.norm.epsilon
            constants |= {"HEAD_SIZE": len(self.norm.weight)} if self.kind == HEAD_NORMED else {}
        return constants


def glu_constants(glu: Glu | None) -> dict[str, Any]:
    if not glu or glu == Glu():
        return {}
    limit = glu.limit if math.isfinite(glu.limit) else 0
    return {"SLOPE": glu.slope, "CUBIC": glu.cubic, "LIMIT": limit, "OFFSET": glu.offset}


class Recording(StepRecording):
    def __init__(
        self, layout: MemoryLayout, shape: StepShape, multiprocessors: int, plain: bool
    ) -> None:
        super().__init__(layout, shape)
        assert isinstance(layout.weights, ShaderWeights)
        self.weights, self._plain = layout.weights, plain
        self.workgroups = 8 * multiprocessors  # enough to keep the GPU busy

    def launch(self, name: str, grid: tuple[int, ...], **parameters: Any) -> None:
        if all(grid):
            self.commands.append(launch(name, grid, plain=self._plain, **parameters))

    def gains(self, source: Source) -> Buffer | None:
        return self.weights.floats(source.norm, source.norm.weight) if source.norm else None

    def row_tiles(self, rows: int, most: int) -> int:
        """For a matvec: the taller its workgroups, the fewer times it rounds its input."""
        return next(
            n
            for n in (8, 4, 2, 1)
            if n == 1 or (n <= most and cdiv(rows, 8 * n) >= self.workgroups // 2)
        )
