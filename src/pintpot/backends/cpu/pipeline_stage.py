"""The first pipeline stage of a model on GPUs: the embeddings and any layers left on the CPU."""

from collections.abc import Sequence
from dataclasses import replace

from pintpot import _native
from pintpot.backends.cpu.program import RunningProgram, record
from pintpot.backends.cpu.recorder import CpuRecorder
from pintpot.core.ops import Floats, Model, keeps_slots
from pintpot.core.step import Capacity, Footprint, Span


class CpuStage(RunningProgram):
    """The embedding look-up and the first `layers` layers: none or more, but never all.

    `recurrent` and the sizes of pages and slots are those of these layers alone.
    """

    def __init__(self, model: Model, capacity: Capacity, threads: int, layers: int) -> None:
        program, footprint, embedded = _record(model, capacity, threads, layers)
        super().__init__(program, footprint, capacity, threads)
        self._embedded = program.rows(embedded[0]) if embedded else None

    @staticmethod
    def measure(model: Model, capacity: Capacity, threads: int, layers: int) -> Footprint:
        _, footprint, _ = _record(model, capacity, threads, layers)
        return footprint

    def step(self, spans: Sequence[Span]) -> Floats:
        """The residual stream, [tokens, hidden], which is valid until the next step.

        Short spans' rows come first, then long ones', each in the order of `spans`. It refuses
        every step that the whole model would, but ignores snapshots if it keeps no recurrent state.
        """
        plain = [replace(span, as_long=False) if span.as_long else span for span in spans]
        self._run(plain, [(0, self._program.size())])
        return self._result[: sum(len(span.tokens) for span in spans)]

    def embed(self, spans: Sequence[Span]) -> None:
        """Only look up `embedded`, which is the last operation, and change no state."""
        end = self._program.size()
        self._program.run(spans, [(end - 1, end)], False)

    def embedded(self, tokens: int) -> Floats | None:
        """The last step's rows as the model's MTP layer embeds them, if it has one."""
        return None if self._embedded is None else self._embedded[:tokens]

    def close(self) -> None:
        self._embedded = None
        super().close()


def _record(
    model: Model, capacity: Capacity, threads: int, layers: int
) -> tuple[_native.Program, Footprint, list[_native.Value]]:
    if not 0 <= layers < len(model.mixers):
        raise ValueError(f"{layers} is not from 0 to {len(model.mixers) - 1} layers")

    embedded = []

    def forward(ops: CpuRecorder) -> _native.Value:
        if keeps_slots(model):
            ops.expect_slots()
        x = model.begin(ops)
        for layer in range(layers):
            x = model.advance(ops, x, layer)
        if model.mtp:
            embedded.append(ops.keep(ops.embed(model.mtp.embedding)))
        return x

    return *record(forward, capacity, threads), embedded
