"""`step.Backend` over a native program."""

from collections.abc import Sequence

import numpy as np

from pintpot import _native
from pintpot.backends.cpu.program import RunningProgram, record
from pintpot.ops import Floats, Model
from pintpot.step import Capacity, Footprint, Span


def measure(model: Model, capacity: Capacity, threads: int) -> Footprint:
    _, footprint = record(model.forward, capacity, threads)
    return footprint


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory: the ceiling on decode."""
    return _native.read_bandwidth(threads, 1 << 30, 5)


class CpuBackend(RunningProgram):
    def __init__(
        self, model: Model, capacity: Capacity, threads: int, instruction_set: str | None = None
    ) -> None:
        program, footprint = record(model.forward, capacity, threads, instruction_set)
        super().__init__(program, footprint, capacity, threads)
        self.vocab_size = model.vocab_size

    def step(self, spans: Sequence[Span]) -> Floats:
        firsts = self._run(spans)
        rows = [first + i for first, s in zip(firsts, spans, strict=True) for i in range(s.outputs)]
        in_order = rows == sorted(rows)
        return self._result[: len(rows)] if in_order else self._result[np.array(rows)]
