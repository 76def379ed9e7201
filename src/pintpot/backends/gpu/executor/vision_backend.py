"""The vision encoder on a GPU, with arenas and a stream apart from the language model's."""

from contextlib import ExitStack

import numpy as np

from pintpot.backends.gpu.cuda import driver, open_device
from pintpot.backends.gpu.cuda.record.vision_recorder import (
    UNIT,
    VisionLayout,
    VisionRecorder,
    vision_kernels,
)
from pintpot.backends.gpu.executor.commands import Copy, KernelLaunch
from pintpot.backends.gpu.executor.memory import DeviceMemory
from pintpot.core.ops import Floats
from pintpot.core.placement import Gpu, Usage
from pintpot.core.vision_ops import Activations, VisionForward, VisionSizes

_HOST_BYTES = 8 << 20  # page-locked, for copies


def measure(needs: VisionSizes, tokens: int) -> tuple[Usage, Usage]:
    """In RAM, and on the GPU."""
    layout, halves_read = VisionLayout(needs, tokens), 2 * tokens * needs.output.width
    on_gpu = Usage(weights=layout.weights.peak, scratch=layout.scratch.peak)
    return Usage(scratch=_HOST_BYTES + halves_read), on_gpu


class GpuVisionBackend(VisionRecorder):
    def __init__(self, model: VisionForward, tokens: int, gpu: Gpu, device: str) -> None:
        layout = VisionLayout(VisionSizes(model), tokens)
        super().__init__(layout, self._run, coarse=device == "interpret")
        with driver.explaining_failure(), ExitStack() as held:
            self._device = open_device(device, gpu)
            held.callback(self._device.close)
            self._device.prepare(vision_kernels(model, layout))
            sizes = {arena.name: arena.peak for arena in (layout.weights, layout.scratch)}
            self._memory = DeviceMemory(self._device, sizes, _HOST_BYTES, threads=2)
            held.callback(self._memory.close)
            self._memory.upload(layout.uploads)
            self._held = held.pop_all()

    def read(self, x: Activations) -> Floats:
        source = self._at(x)
        halves = source.element == "fp16"
        values = np.empty((x.count, x.width), np.float16 if halves else np.float32)
        self._device.enter()
        self._memory.read(source, values.reshape(-1).view(np.uint8))
        return np.multiply(values, UNIT if halves else 1, dtype=np.float32)

    def close(self) -> None:
        self._held.close()

    def _run(self, command: Copy | KernelLaunch) -> None:
        self._device.enter()  # the language model may have used another GPU meanwhile
        if isinstance(command, KernelLaunch):
            self._memory.run(command)
        else:
            self._memory.upload([command])
