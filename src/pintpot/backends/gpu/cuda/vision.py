"""The vision encoder on a GPU, with arenas and a stream apart from the language model's."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Arena, Buffer, Copy, Kernel, KernelLaunch
from pintpot.backends.gpu.cuda.launch import launch
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.ops import Floats
from pintpot.core.placement import Gpu, Usage
from pintpot.core.vision_ops import (
    Activation,
    Activations,
    LayerNorm,
    Linear,
    VisionForward,
    VisionSizes,
)
from pintpot.core.vision_ops import Buffer as BufferName

UNIT = 16.0
"""Float16 values count in this unit, so they reach a million. An encoder's last blocks hold a few
values that are thousands of times the rest. Past that they saturate, and are never infinite."""

_TILE, _STEP, _QUERIES, _KEYS = 128, 64, 128, 64
_HOST_BYTES = 8 << 20  # page-locked, for copies


class VisionLayout:
    """Weights keep the file's bytes. All but F16 are converted before each use, into `spare`."""

    def __init__(self, needs: VisionSizes, tokens: int) -> None:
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


class VisionRecorder:
    """`vision_ops.VisionOps`, handing each command to `emit`."""

    def __init__(
        self, layout: VisionLayout, emit: Callable[[Copy | KernelLaunch], None], coarse: bool
    ) -> None:
        self._layout, self._emit = layout, emit
        # The interpreter's time follows the number of programs.
        self._block = 1 << 16 if coarse else 1024

    def load(self, buffer: BufferName, values: Floats) -> Activations:
        layout, target = self._layout, self._layout.buffers[buffer]
        if target.element == "fp32":
            self._emit(_copy(target, values))
        else:
            step = layout.spare_bytes // 1024 * 256  # whole lines, as one kernel serves each piece
            for first in range(0, values.size, step):
                piece = values.reshape(-1)[first : first + step]
                self._emit(_copy(layout.spare, piece))
                self._to_halves(layout.spare, "F32", piece.size, 1 / UNIT, target.at(first))
        return Activations(buffer, *values.shape)

    def set_rotation(self, cos_sin: Floats) -> None:
        self._emit(_copy(self._layout.cos_sin, cos_sin))

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        out, (weight, bias) = x.result(x.width), self._layout.norms[norm]
        columns = power_of_two(x.width)
        rows = max(self._block // columns, 1)
        self._launch(
            "vit.layer_norm",
            (cdiv(x.count, rows),),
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
        return out

    def linear(
        self, x: Activations, linear: Linear, activation: Activation = "none"
    ) -> Activations:
        out = x.result(len(linear.bias))
        self._multiply(x, linear, activation, out)
        return out

    def add_linear(self, stream: Activations, x: Activations, linear: Linear) -> None:
        self._multiply(x, linear, "add", stream)

    def attention(self, qkv: Activations, heads: int) -> Activations:
        out, size = qkv.result(qkv.width // 3), qkv.width // 3 // heads
        main = max(power_of_two(size) // 2, 16)
        shared = {"qkv": self._at(qkv), "rows": qkv.count, "HEADS": heads, "SIZE": size}
        grid = (cdiv(qkv.count * out.width, self._block),)
        self._launch("vit.rotate", grid, **shared, cos_sin=self._layout.cos_sin, BLOCK=self._block)
        self._launch(
            "vit.attend",
            (cdiv(qkv.count, _QUERIES), heads),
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
        return out

    def _multiply(self, x: Activations, linear: Linear, then: str, out: Activations) -> None:
        weights, bias = self._layout.linears[linear]
        if linear.weight.type != "F16":
            stored, weights = weights, self._layout.spare
            self._to_halves(stored, linear.weight.type, x.width * out.width, 1.0, weights)
        self._launch(
            "vit.gemm",
            (cdiv(out.width, _TILE), cdiv(x.count, _TILE)),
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

    def _to_halves(self, source: Buffer, type: str, count: int, factor: float, out: Buffer) -> None:
        self._launch(
            "vit.to_halves",
            (cdiv(count, self._block),),
            source=source,
            out=out.of("fp16"),
            count=count,
            factor=factor,
            TYPE=type,
            BLOCK=self._block,
        )

    def _launch(self, name: str, grid: tuple[int, ...], **parameters: Any) -> None:
        self._emit(launch(name, grid, **parameters))

    def _at(self, rows: Activations) -> Buffer:
        return self._layout.buffers[rows.buffer]


def vision_kernels(model: VisionForward, layout: VisionLayout) -> set[Kernel]:
    """No kernel depends on an image's size."""
    commands: list[Copy | KernelLaunch] = []
    pixels = np.zeros((model.token_side, model.token_side, 3), np.uint8)
    list(model.forward(VisionRecorder(layout, commands.append, coarse=False), pixels))
    return {command.kernel for command in commands if isinstance(command, KernelLaunch)}


def _copy(target: Buffer, values: NDArray[np.uint8] | Floats) -> Copy:
    return Copy(target, np.ascontiguousarray(values).reshape(-1).view(np.uint8), values.nbytes)


def measure_vision(needs: VisionSizes, tokens: int) -> tuple[Usage, Usage]:
    """In RAM, and on the GPU."""
    layout, halves_read = VisionLayout(needs, tokens), 2 * tokens * needs.output.width
    on_gpu = Usage(weights=layout.weights.peak, scratch=layout.scratch.peak)
    return Usage(scratch=_HOST_BYTES + halves_read), on_gpu


class GpuVisionBackend(VisionRecorder):
    def __init__(self, model: VisionForward, tokens: int, gpu: Gpu, platform: Platform) -> None:
        layout = VisionLayout(VisionSizes(model), tokens)
        super().__init__(layout, self._run, coarse=platform.emulated)
        with platform.explaining_failure(), ExitStack() as held:
            self._device = platform.open(gpu)
            held.callback(self._device.close)
            self._device.load(vision_kernels(model, layout))
            sizes = {arena.name: arena.peak for arena in (layout.weights, layout.scratch)}
            self._memory = DeviceMemory(self._device, sizes, _HOST_BYTES, threads=2)
            held.callback(self._memory.close)
            self._memory.upload(layout.uploads)
            self._held = held.pop_all()

    def read(self, x: Activations) -> Floats:
        source = self._at(x)
        halves = source.element == "fp16"
        values = np.empty((x.count, x.width), np.float16 if halves else np.float32)
        self._device.make_current()
        self._memory.read(source, values.reshape(-1).view(np.uint8))
        return np.multiply(values, UNIT if halves else 1, dtype=np.float32)

    def close(self) -> None:
        self._held.close()

    def _run(self, command: Copy | KernelLaunch) -> None:
        self._device.make_current()  # the language model may have used another GPU meanwhile
        if isinstance(command, KernelLaunch):
            self._memory.run(command)
        else:
            self._memory.upload([command])
