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
from pintpot.backends.gpu.executor.stage_plan import StagePlan
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.backends.gpu.sizes import row_stride
from pintpot.core.ops import Floats, output_size
from pintpot.core.step import Span
from pintpot.errors import DeviceError

MAX_RECORDED_STEPS = 96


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
        device.make_current()
        self._sizes = plan.arena_bytes()
        self.memory = DeviceMemory(device, self._sizes, plan.host_bytes, threads)
        self.memory.upload(layout.weights.uploads(Buffer("scratch", 0, "u8")))
        offload = layout.offload
        self.experts = RamExperts(offload, self.memory, threads) if offload else None
        self._replayer = Replayer(self.memory, self.experts)

    def run(self, batch: Batch, x: Floats) -> Floats:
        """The logits or the bits of the greedy tokens, or the hidden states for the next GPU."""
        plan = self.plan
        self._execute(batch, x)
        if not plan.is_last:
            return self.memory.view(plan.host_output, *x.shape)
        if batch.shape.greedy_limit:
            return self.memory.view(plan.host_output, batch.outputs)
        width = output_size(plan.model)
        return self.memory.view(plan.host_output, batch.outputs, row_stride(width))[:, :width]

    def run_mtp(self, batch: Batch, previous: Floats) -> tuple[Floats, Floats]:
        """See `drafting.DraftingBackend`."""
        assert self.plan.mtp
        self._execute(batch, previous)
        states, logits = self.plan.mtp.results(self.memory, batch.shape)
        return states, np.concatenate(logits, axis=1)

    def _execute(self, batch: Batch, x: Floats) -> None:
        layout = self.plan.layout
        self.device.make_current()
        step, at = self.recorded(batch.shape), TableOffsets.of(batch.shape, layout.capacity)
        inputs = self.memory.view(self.plan.host_input, at.end + x.size)
        write_tables(inputs, at, batch.spans, batch.journals, layout.capacity)
        inputs[at.end :].view(np.float32)[:] = x.ravel()
        if layout.mtp:
            self.memory.view(layout.mtp.embedded, *x.shape)[:] = batch.embedded
        if self.experts:
            self.experts.begin_step(batch.spans)
        self._replayer.queue(step, batch.tokens, batch.outputs)
        if self.experts and not batch.shape.drafts:  # while the GPU computes the head
            self.experts.end_step(batch.tokens, batch.outputs if self._ends_in_ram() else None)
        self.device.synchronize("compute")
        self.kernel_launches += len(step.launches)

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
        as_graph = not (shape.long_spans or streams_experts)
        return self._replayer.record(commands, shape.rows <= MATVEC_ROWS, as_graph)
