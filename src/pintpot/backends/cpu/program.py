"""A native program with its KV pages and slots, for a whole forward pass or some of its layers."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.backends.cpu.errors import model_errors, resource_errors
from pintpot.backends.cpu.recorder import CpuRecorder, Part
from pintpot.core.step import Capacity, Footprint, Span


def record(
    forward: Callable[[CpuRecorder], _native.Value],
    capacity: Capacity,
    threads: int,
    instruction_set: str | None = None,
) -> tuple[_native.Program, Footprint]:
    """Allocates nothing."""
    program = _native.Program(instruction_set or _native.instruction_sets()[0], capacity, threads)
    with model_errors():
        return program, Footprint(*program.finish(forward(CpuRecorder(program))))


class RunningProgram:
    """All of `step.Backend` that does not depend on what a step returns."""

    snapshot_alignment = 0

    def __init__(
        self, program: _native.Program, footprint: Footprint, capacity: Capacity, threads: int
    ) -> None:
        self.capacity = capacity
        self.recurrent = footprint.slot_bytes > 0
        self.page_bytes = footprint.page_bytes
        self.slot_bytes = footprint.slot_bytes + self.recurrent  # and a byte: the journal's length
        self._program = program
        with resource_errors(footprint.usage(capacity).total, threads):
            self._result = program.start()

    def preload(self) -> None:
        self._program.preload()

    def _run(self, spans: Sequence[Span], parts: Sequence[Part]) -> list[int]:
        """Returns each span's first row among the outputs."""
        if self.recurrent and any(span.snapshots for span in spans):
            raise ValueError("invalid step: this back end takes no snapshots inside a span")
        return self._program.run(spans, parts, True)

    def copy_page(self, source: int, target: int) -> None:
        self._program.copy_page(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._program.copy_slot(source, target)

    def rewind(self, slot: int, tokens: int) -> None:
        self._program.rewind(slot, tokens)

    def export_page(self, page: int, out: NDArray[np.uint8]) -> None:
        self._program.export_page(page, out)

    def import_page(self, page: int, data: NDArray[np.uint8]) -> None:
        self._program.import_page(page, data)

    def export_slot(self, slot: int, out: NDArray[np.uint8]) -> None:
        self._program.export_slot(slot, out)

    def import_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._program.import_slot(slot, data)

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of operation since the last call."""
        return self._program.take_profile()

    def close(self) -> None:
        # Not freed outright: rows that a caller still holds keep their arena alive.
        for name in ("_program", "_result"):
            vars(self).pop(name, None)
