"""The vision tower's operations as commands for a card, and where its values lie there."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Arena, Buffer, Copy, Kernel, Launch, launch
from pintpot.backends.gpu.sizes import blocks_of, power_of_two
from pintpot.ops import Floats
from pintpot.tower_ops import Activation, LayerNorm, Linear, Needs, Rows, TowerModel
from pintpot.tower_ops import Buffer as BufferName

UNIT = 16.0
"""Float16 values count in this unit, so they reach a million. A tower's last blocks hold a few
values that are thousands of times the rest. Past that they saturate, and are never infinite."""

_TILE, _STEP, _QUERIES, _KEYS = 128, 64, 128, 64


class Layout:
    """Weights keep the file's bytes. All but F16 are converted before each use, into `spare`."""

    def __init__(self, needs: Needs, tokens: int) -> None:
        self.weights, self.scratch = Arena("weights"), Arena("scratch")
        self.uploads: list[Copy] = []
        self.linears = {
            each: (self._keep(each.weight.data), self._keep(each.bias).of("fp32"))
            for each in needs.linears
        }
        self.norms = {
            each: (self._keep(each.weight).of("fp32"), self._keep(each.bias).of("fp32"))
            for each in needs.norms
        }
        self.buffers = {
            name: self.scratch.take("fp32" if name == "stream" else "fp16", tokens * values)
            for name, values in needs.values.items()
        }
        self.cos_sin = self.scratch.take("fp32", tokens * needs.rotation_values)
        converted = (each.weight.shape for each in needs.linears if each.weight.type != "F16")
        self.spare_bytes = max([1 << 20, *(2 * math.prod(shape) for shape in converted)])
        self.spare = self.scratch.take("u8", self.spare_bytes)

    def _keep(self, values: NDArray[np.uint8] | Floats) -> Buffer:
        target = self.weights.take("u8", values.nbytes)
        self.uploads.append(_copy(target, values))
        return target


class TowerRecorder:
    """`tower_ops.TowerOps`, handing each command to `emit`."""

    def __init__(
        self, layout: Layout, emit: Callable[[Copy | Launch], None], coarse: bool = False
    ) -> None:
        self._layout, self._emit = layout, emit
        # The interpreter's time follows the number of programs.
        self._block = 1 << 16 if coarse else 1024

    def load(self, buffer: BufferName, values: Floats) -> Rows:
        layout, target = self._layout, self._layout.buffers[buffer]
        if target.element == "fp32":
            self._emit(_copy(target, values))
        else:
            step = layout.spare_bytes // 1024 * 256  # whole lines, as one kernel serves each piece
            for first in range(0, values.size, step):
                piece = values.reshape(-1)[first : first + step]
                self._emit(_copy(layout.spare, piece))
                self._to_halves(layout.spare, "F32", piece.size, 1 / UNIT, target.at(first))
        return Rows(buffer, *values.shape)

    def set_rotation(self, cos_sin: Floats) -> None:
        self._emit(_copy(self._layout.cos_sin, cos_sin))

    def layer_norm(self, x: Rows, norm: LayerNorm) -> Rows:
        out, (weight, bias) = x.result(x.width), self._layout.norms[norm]
        columns = power_of_two(x.width)
        rows = max(self._block // columns, 1)
        self._emit(
            launch(
                "tower.layer_norm",
                (blocks_of(x.count, rows),),
                x=self._at(x),
                weight=weight,
                bias=bias,
                out=self._at(out),
                rows=x.count,
                epsilon=norm.epsilon,
                WIDTH=x.width,
                UNIT=UNIT,
                ROWS=rows,
                COLUMNS=columns,
            )
        )
        return out

    def linear(self, x: Rows, linear: Linear, activation: Activation = "none") -> Rows:
        out = x.result(len(linear.bias))
        self._multiply(x, linear, activation, out)
        return out

    def add_linear(self, stream: Rows, x: Rows, linear: Linear) -> None:
        self._multiply(x, linear, "add", stream)

    def attention(self, qkv: Rows, heads: int) -> Rows:
        out, size = qkv.result(qkv.width // 3), qkv.width // 3 // heads
        main = max(power_of_two(size) // 2, 16)
        shared: dict[str, Any] = {
            "qkv": self._at(qkv),
            "rows": qkv.count,
            "HEADS": heads,
            "SIZE": size,
        }
        grid = (blocks_of(qkv.count * out.width, self._block),)
        self._emit(
            launch("tower.rotate", grid, **shared, cos_sin=self._layout.cos_sin, BLOCK=self._block)
        )
        self._emit(
            launch(
                "tower.attend",
                (blocks_of(qkv.count, _QUERIES), heads),
                warps=8,
                stages=2,
                **shared,
                out=self._at(out),
                scale=UNIT**2 * math.log2(math.e) / math.sqrt(size),
                MAIN=main,
                REST=power_of_two(max(size - main, 16)),
                QUERIES=_QUERIES,
                KEYS=_KEYS,
            )
        )
        return out

    def _multiply(self, x: Rows, linear: Linear, then: str, out: Rows) -> None:
        weights, bias = self._layout.linears[linear]
        if linear.weight.type != "F16":
            stored, weights = weights, self._layout.spare
            self._to_halves(stored, linear.weight.type, x.width * out.width, 1.0, weights)
        self._emit(
            launch(
                "tower.gemm",
                (blocks_of(out.width, _TILE), blocks_of(x.count, _TILE)),
                warps=8,
                stages=3,
                x=self._at(x),
                weights=weights.of("fp16"),
                bias=bias,
                out=self._at(out),
                rows=x.count,
                height=out.width,
                width=x.width,
                THEN=then,
                UNIT=UNIT,
                TILE=_TILE,
                STEP=_STEP,
            )
        )

    def _to_halves(self, source: Buffer, type: str, count: int, factor: float, out: Buffer) -> None:
        self._emit(
            launch(
                "tower.to_halves",
                (blocks_of(count, self._block),),
                source=source,
                out=out.of("fp16"),
                count=count,
                factor=factor,
                TYPE=type,
                BLOCK=self._block,
            )
        )

    def _at(self, rows: Rows) -> Buffer:
        return self._layout.buffers[rows.buffer]


def tower_kernels(model: TowerModel, layout: Layout) -> set[Kernel]:
    """No kernel depends on an image's size."""
    commands: list[Copy | Launch] = []
    pixels = np.zeros((model.token_side, model.token_side, 3), np.uint8)
    list(model.forward(TowerRecorder(layout, commands.append), pixels))
    return {command.kernel for command in commands if isinstance(command, Launch)}


def _copy(target: Buffer, values: NDArray[np.uint8] | Floats) -> Copy:
    return Copy(target, np.ascontiguousarray(values).reshape(-1).view(np.uint8), values.nbytes)
