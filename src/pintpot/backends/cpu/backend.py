"""`step.Backend` over a native program."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.backends.cpu.recorder import Recorder
from pintpot.errors import ModelError, SettingsError
from pintpot.ops import Floats, Model
from pintpot.step import Capacity, Footprint, Span


def measure(model: Model, capacity: Capacity, threads: int) -> Footprint:
    _, footprint = _record(model, capacity, threads, None)
    return footprint


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory: the ceiling on decode."""
    return _native.read_bandwidth(threads, 1 << 30, 5)


class CpuBackend:
    state_format = "cpu-1"

    def __init__(
        self, model: Model, capacity: Capacity, threads: int, instruction_set: str | None = None
    ) -> None:
        self._program, footprint = _record(model, capacity, threads, instruction_set)
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        self.recurrent = footprint.slot_bytes > 0
        self.page_bytes = footprint.page_bytes
        self.slot_bytes = footprint.slot_bytes + self.recurrent  # and a byte: the journal's length
        try:
            self._logits = self._program.start()
        except MemoryError:
            raise SettingsError(
                f"The system refused {footprint.total(capacity) / 2**30:.1f} GiB for the cache and "
                "buffers. Lower -c, or raise this process's memory limit (ulimit -v)."
            ) from None
        except RuntimeError as error:
            raise SettingsError(f"Cannot start {threads} threads ({error}). Lower -t.") from None

    def preload(self) -> None:
        self._program.preload()

    def step(self, spans: Sequence[Span]) -> Floats:
        firsts = self._program.run(spans)
        rows = [first + i for first, s in zip(firsts, spans, strict=True) for i in range(s.outputs)]
        in_order = rows == sorted(rows)
        return self._logits[: len(rows)] if in_order else self._logits[np.array(rows)]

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
        # Not freed outright: logits that a caller still holds keep their arena alive.
        for name in ("_program", "_logits"):
            vars(self).pop(name, None)


def _record(
    model: Model, capacity: Capacity, threads: int, instruction_set: str | None
) -> tuple[_native.Program, Footprint]:
    program = _native.Program(instruction_set or _native.instruction_sets()[0], capacity, threads)
    try:
        return program, Footprint(*program.finish(model.forward(Recorder(program))))
    except ValueError as error:
        raise ModelError(
            f"The CPU kernels cannot run this model: {error}. If the file is not damaged, "
            "--device reference may run it, slowly."
        ) from None
