"""The vision tower on a card, with arenas and a stream apart from the language model's."""

from contextlib import ExitStack

import numpy as np

from pintpot.backends.gpu.commands import Copy, Launch
from pintpot.backends.gpu.devices import driver, open_device
from pintpot.backends.gpu.memory import Memory
from pintpot.backends.gpu.record.tower import UNIT, Layout, TowerRecorder, tower_kernels
from pintpot.ops import Floats
from pintpot.placement import Card, Usage
from pintpot.tower_ops import Needs, Rows, TowerModel

_HOST_BYTES = 8 << 20  # page-locked, for copies


def measure(needs: Needs, tokens: int) -> tuple[Usage, Usage]:
    """In RAM, and on the card."""
    layout, halves_read = Layout(needs, tokens), 2 * tokens * needs.output.width
    on_card = Usage(weights=layout.weights.peak, scratch=layout.scratch.peak)
    return Usage(scratch=_HOST_BYTES + halves_read), on_card


class GpuTower(TowerRecorder):
    def __init__(self, model: TowerModel, tokens: int, card: Card, device: str) -> None:
        layout = Layout(Needs(model), tokens)
        super().__init__(layout, self._run, coarse=device == "interpret")
        with driver.explaining_failure(), ExitStack() as held:
            self._device = open_device(device, card)
            held.callback(self._device.close)
            self._device.prepare(tower_kernels(model, layout))
            sizes = {arena.name: arena.peak for arena in (layout.weights, layout.scratch)}
            self._memory = Memory(self._device, sizes, _HOST_BYTES, threads=2)
            held.callback(self._memory.close)
            self._memory.upload(layout.uploads)
            self._held = held.pop_all()

    def read(self, x: Rows) -> Floats:
        source = self._at(x)
        halves = source.element == "fp16"
        values = np.empty((x.count, x.width), np.float16 if halves else np.float32)
        self._device.enter()
        self._memory.read(source, values.reshape(-1).view(np.uint8))
        return np.multiply(values, UNIT if halves else 1, dtype=np.float32)

    def close(self) -> None:
        self._held.close()

    def _run(self, command: Copy | Launch) -> None:
        self._device.enter()  # the language model may have used another card meanwhile
        if isinstance(command, Launch):
            self._memory.run(command)
        else:
            self._memory.upload([command])
