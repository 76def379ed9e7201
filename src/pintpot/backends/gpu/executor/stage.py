"""One GPU's pipeline stage: uploads its layers, then replays a recording for each step."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.device import Device
from pintpot.backends.gpu.executor.batch import (
    MATVEC_ROWS,
    Journal,
    StepShape,
    TableOffsets,
    write_tables,
)
from pintpot.backends.gpu.executor.replay import RecordedStep, Replayer
from pintpot.backends.gpu.executor.sampling_pass import EMBEDDINGS, FIRST_TURN
from pintpot.backends.gpu.executor.selections import (
    RESULT,
    read_candidates,
    selections_size,
    write_selections,
)
from pintpot.backends.gpu.executor.stage_plan import StagePlan
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.backends.gpu.sizes import row_stride
from pintpot.core.candidates import Candidates, QueuedStep, Selection
from pintpot.core.ops import Floats, output_size
from pintpot.core.step import Span
from pintpot.core.tensor import materialized
from pintpot.errors import DeviceError, GpuFullError

MAX_RECORDED_STEPS = 96

_STAGING = Buffer("scratch", 0, "u8")


class Batch(NamedTuple):
    shape: StepShape
    spans: Sequence[Span]
    journals: Sequence[Journal]
    tokens: int
    outputs: int
    embedded: Floats | None = None  # for an MTP layer


class Stage:
    def __init__(self, plan: StagePlan, device: Device, threads: int) -> None:
        self.plan, self.device, layout = plan, device, plan.layout
        self.kernel_launches = 0
        self._steps: OrderedDict[StepShape, RecordedStep] = OrderedDict()
        self._unread: dict[Buffer, str] = {}  # the events that end queued steps, by their inputs
        self._latest: Batch | None = None  # of those that sample
        device.make_current()
        self._sizes = plan.arena_bytes()
        self.memory = DeviceMemory(device, self._sizes, plan.host_bytes, threads, plan.boundaries())
        self.memory.upload(layout.weights.uploads(_STAGING))
        offload = layout.offload
        self.experts = RamExperts(offload, self.memory, threads) if offload else None
        self._replayer = Replayer(self.memory, self.experts)

    def run(self, batch: Batch, x: Floats) -> Floats:
        """The logits, or the hidden states for the next GPU."""
        plan = self.plan
        self._queue(batch, x, plan.host_input)
        self.device.synchronize("compute")
        if not plan.is_last:
            return self.memory.view(plan.host_output, *x.shape)
        width = output_size(plan.model)
        return self.memory.view(plan.host_output, batch.outputs, row_stride(width))[:, :width]

    def run_mtp(self, batch: Batch, previous: Floats) -> None:
        """`plan.mtp` reads the results."""
        self._queue(batch, previous, self.plan.host_input)
        self.device.synchronize("compute")

    def sample(self, batch: Batch, x: Floats, selections: Sequence[Selection | None]) -> QueuedStep:
        """See `candidates.SamplingBackend.queue`."""
        sampling = self.plan.sampling
        assert sampling
        shape, turn = batch.shape, sampling.turns[batch.shape.sampling]
        self._await(turn.inputs)
        table = self.memory.view(turn.selections, selections_size(shape.outputs, shape.spans))
        counts = write_selections(table, shape.outputs, batch.spans, selections)
        self._queue(batch, x, turn.inputs)
        self._unread[turn.inputs] = event = f"turn {shape.sampling}"
        self.device.record_event(event, "compute")()
        if shape.sampling != FIRST_TURN:
            self.device.is_idle("compute")  # under WSL2, asking is what sends the queued work
        self._latest = batch

        def read_row(output: int) -> Floats:
            place = sampling.logits[shape] if self._latest is batch else sampling.saved_logits
            row = np.empty(self.plan.model.vocab_size, np.float32)
            self.device.make_current()
            self.memory.read(place.at(output * row_stride(len(row))), row.view(np.uint8))
            return row

        def wait() -> list[Candidates]:
            self._await(turn.inputs)
            results = self.memory.view(turn.results, len(counts), RESULT)
            return read_candidates(results, counts, read_row)

        return wait

    def load_embeddings(self) -> None:
        """Puts the table where a step that follows another finds it."""
        sampling = self.plan.sampling
        assert sampling
        if size := sampling.table_bytes:
            if not self.plan.gpu.can_pin(self.plan.host_bytes + size):
                raise GpuFullError("the driver limits page-locked RAM", "")
            self.device.make_current()
            self.memory.add_pinned(EMBEDDINGS.arena, size)
            with materialized([sampling.table]):
                weights = self.plan.layout.weights
                self.memory.upload(weights.upload(sampling.table, EMBEDDINGS, _STAGING))

    def _await(self, inputs: Buffer) -> None:
        """Wait for the step that was queued with these inputs, if nobody has."""
        if event := self._unread.pop(inputs, None):
            self.device.make_current()
            self.device.synchronize_event(event)

    def _queue(self, batch: Batch, x: Floats, place: Buffer) -> None:
        layout = self.plan.layout
        self._await(place)
        self.device.make_current()
        step, at = self.recorded(batch.shape), TableOffsets.of(batch.shape, layout.capacity)
        inputs = self.memory.view(place, at.end + x.size)
        write_tables(inputs, at, batch.spans, batch.journals, layout.capacity)
        inputs[at.end :].view(np.float32)[:] = x.ravel()
        if layout.mtp:
            self.memory.view(layout.mtp.embedded, *x.shape)[:] = batch.embedded
        if self.experts:
            self.experts.begin_step(batch.spans)
        self._replayer.queue(step, batch.tokens, batch.outputs)
        self.kernel_launches += len(step.launches)
        if self.experts and not batch.shape.drafts:  # while the GPU computes the head
            self.experts.end_step(batch.tokens, batch.outputs if self._ends_in_ram() else None)

    def close(self) -> None:
        with suppress(DeviceError):  # after a kernel's fault, every call fails
            self.device.make_current()
        while self._steps:
            self._steps.popitem()[1].close()
        self.memory.close()
        if self.experts:
            self.experts.cpu.close()
        self.experts = None
        del self._replayer

    def _ends_in_ram(self) -> bool:
        """Whether the CPU's last experts get only the outputs' rows. An MTP layer needs all."""
        plan, offload = self.plan, self.plan.layout.offload
        return bool(plan.is_last and not plan.mtp and offload and offload.last == plan.layers[-1])

    def recorded(self, shape: StepShape) -> RecordedStep:
        if shape not in self._steps:
            if len(self._steps) == MAX_RECORDED_STEPS:
                self._steps.popitem(last=False)[1].close()
            self._steps[shape] = self._record(shape)
        self._steps.move_to_end(shape)
        return self._steps[shape]

    def _record(self, shape: StepShape) -> RecordedStep:
        commands = self.plan.record(shape)
        assert self.plan.arena_bytes() == self._sizes, f"{shape} outgrew the arenas"
        streams_experts = self.experts and shape.rows > self.experts.max_rows
        short = shape.rows <= MATVEC_ROWS
        as_graph = (short or not shape.long_spans) and not streams_experts
        return self._replayer.record(commands, short, as_graph)
