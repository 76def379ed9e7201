"""`step.Backend` over a native program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pintpot import _native
from pintpot.backends import drafting
from pintpot.backends.cpu.coarse_head import coarse_head_bytes
from pintpot.backends.cpu.errors import resource_errors
from pintpot.backends.cpu.program import RunningProgram, record
from pintpot.backends.cpu.recorder import CpuRecorder, Part
from pintpot.core.ops import Drafter, Floats, Model
from pintpot.core.step import SHORT_SPAN, Capacity, Footprint, Span, state_format
from pintpot.core.tensor import Tensor


def measure(model: Model, capacity: Capacity, threads: int) -> Footprint:
    _, footprint = record(_Passes(model).record, capacity, threads)
    return footprint


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory: the ceiling on decode."""
    return _native.read_bandwidth(threads, 1 << 30, 5)


@dataclass(frozen=True)
class _DraftPass:
    parts: list[Part]
    previous: _native.Value
    states: _native.Value
    logits: Sequence[_native.Value]


class _Passes:
    """One program holds every pass. A call runs some parts of it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.steps: dict[bool, list[Part]] = {}  # by whether all rows are short spans' outputs
        self.top_k_steps: dict[bool, list[Part]] = {}  # the same, with the head in two stages
        self.head_bytes = self.copy_bytes = 0
        self.drafts: dict[bool, _DraftPass] = {}  # by `full_vocab`

    def record(self, ops: CpuRecorder) -> _native.Value:
        logits = self._model.forward(ops)
        self.steps = {every: ops.parts(every) for every in (False, True)}
        if ops.last_projection:
            self._record_top_logits(ops, *ops.last_projection, logits)
        if self._model.mtp:
            self._record_drafts(ops, self._model.mtp)
        return logits

    def _record_top_logits(
        self, ops: CpuRecorder, at: int, x: _native.Value, head: Tensor, logits: _native.Value
    ) -> None:
        self.head_bytes, self.copy_bytes = head.data.nbytes, coarse_head_bytes(head)
        if self.copy_bytes:
            ops.top_logits(x, head, logits)
            for every, (*layers, (first, end)) in self.steps.items():
                self.top_k_steps[every] = [*layers, (first, at), (end, end + 1), (at + 1, end)]

    def _record_drafts(self, ops: CpuRecorder, mtp: Drafter) -> None:
        start, previous = ops.position, ops.new_input(self._model.hidden_size)
        states = ops.keep(mtp.advance(ops, previous))
        layer = start, ops.position
        for full_vocab in (False, True):
            start = ops.position
            heads = drafting.heads(mtp, full_vocab).values()
            logits = [ops.keep(each) for each in ops.project(states, *heads)]
            parts = [layer, (start, ops.position)]
            self.drafts[full_vocab] = _DraftPass(parts, previous, states, logits)


class CpuBackend(RunningProgram, drafting.DraftingBackend):
    def __init__(
        self, model: Model, capacity: Capacity, threads: int, instruction_set: str | None = None
    ) -> None:
        self._passes = _Passes(model)
        program, footprint = record(self._passes.record, capacity, threads, instruction_set)
        super().__init__(program, footprint, capacity, threads)
        self._threads = threads
        self.head_saving = 0  # bytes that a step with a `top_k` does not read
        self.vocab_size = model.vocab_size
        self.rare_tokens = model.mtp.rare if model.mtp else None
        # Raise its version with any change to how native/ lays out a page or a slot.
        self.state_format = state_format("cpu", mtp=bool(model.mtp))

    def copy_head(self) -> None:
        """Make the head's small copy, which takes `coarse_head_bytes` beyond the footprint."""
        with resource_errors(self._passes.copy_bytes, self._threads):
            self._program.copy_head()
        self.uses_top_k = True
        self.head_saving = self._passes.head_bytes - self._passes.copy_bytes

    def step(self, spans: Sequence[Span]) -> Floats:
        every = all(len(s.tokens) == s.outputs <= SHORT_SPAN and not s.as_long for s in spans)
        top_k = self.uses_top_k and all(s.outputs <= SHORT_SPAN * bool(s.top_k) for s in spans)
        firsts = self._run(
            spans, (self._passes.top_k_steps if top_k else self._passes.steps)[every]
        )
        rows = [first + i for first, s in zip(firsts, spans, strict=True) for i in range(s.outputs)]
        in_order = rows == sorted(rows)
        return self._result[: len(rows)] if in_order else self._result[np.array(rows)]

    def last_hidden(self, slot: int) -> Floats:
        return self._program.last_hidden(slot)

    def mtp_forward(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, Floats]:
        recorded, rows, count = self._passes.drafts[full_vocab], self._program.rows, len(spans)
        rows(recorded.previous)[:count] = previous
        self._program.run(spans, recorded.parts, False)
        logits = np.concatenate([rows(each)[:count] for each in recorded.logits], axis=1)
        return rows(recorded.states)[:count], logits

    def close(self) -> None:
        self._passes.drafts.clear()  # its values keep the program alive
        super().close()
