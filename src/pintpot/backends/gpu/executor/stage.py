"""One GPU at work: uploads its share of the model, then replays a recording for each step."""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pintpot.backends.gpu.cuda import Call, CaptureError, Device, Graph
from pintpot.backends.gpu.executor.batch import (
    MATVEC_ROWS,
    Journal,
    StepShape,
    Tables,
    write_tables,
)
from pintpot.backends.gpu.executor.commands import Buffer, Command, HostTurn, KernelLaunch
from pintpot.backends.gpu.executor.memory import DeviceMemory
from pintpot.backends.gpu.executor.memory_plan import Blueprint
from pintpot.backends.gpu.executor.sizes import row_stride
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.core.ops import Floats
from pintpot.core.step import Span

log = logging.getLogger(__name__)

MOST_PROGRAMS = 96

Watch = Callable[[Command, Call], Call]


@dataclass
class Program:
    commands: list[Command]
    calls: list[Call | HostTurn]  # one for each command
    turns: list[HostTurn]
    launches: int
    graph: Graph | None = None


class Batch(NamedTuple):
    shape: StepShape
    spans: Sequence[Span]
    journals: Sequence[Journal]
    tokens: int
    outputs: int
    embedded: Floats | None = None  # for an MTP layer


class Stage:
    def __init__(self, blueprint: Blueprint, device: Device, threads: int) -> None:
        self.blueprint, self.device = blueprint, device
        # A launch that blocks would wait for the CPU, which only starts once it returns.
        self.use_graphs = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"
        self.kernel_launches = 0
        self._programs: OrderedDict[StepShape, Program] = OrderedDict()
        has = blueprint.resources
        device.enter()
        self._sizes = blueprint.arena_bytes()
        self.memory = DeviceMemory(device, self._sizes, blueprint.host_bytes, threads)
        self.memory.upload(has.store.uploads(Buffer("scratch", 0, "u8")))
        self.experts = has.offload and RamExperts(has.offload, has.store, self.memory, threads)

    def run(self, batch: Batch, x: Floats, watch: Watch | None = None) -> Floats:
        """The logits, or the stream for the next GPU. `watch` wraps each command, for profiles."""
        blueprint = self.blueprint
        self._send(batch, x, watch)
        if self.experts:
            self.experts.end_step(batch.tokens, batch.outputs if self._ends_in_ram() else None)
        if not blueprint.is_last:
            return self.memory.view(blueprint.outbox, *x.shape)
        width = blueprint.model.vocab_size
        return self.memory.view(blueprint.outbox, batch.outputs, row_stride(width))[:, :width]

    def guess(self, batch: Batch, previous: Floats) -> tuple[Floats, Floats]:
        """See `drafting.DraftPass`."""
        assert self.blueprint.drafts
        self._send(batch, previous, None)
        states, logits = self.blueprint.drafts.results(self.memory, batch.shape)
        return states, np.concatenate(logits, axis=1)

    def _send(self, batch: Batch, x: Floats, watch: Watch | None) -> None:
        blueprint, capacity = self.blueprint, self.blueprint.resources.capacity
        self.device.enter()
        program, at = self._program(batch.shape), Tables.of(batch.shape, capacity)
        inbox = self.memory.view(blueprint.inbox, at.end + x.size)
        write_tables(inbox, at, batch.spans, batch.journals, capacity)
        inbox[at.end :].view(np.float32)[:] = x.ravel()
        if carry := blueprint.resources.carry:
            self.memory.view(carry.embedded, *x.shape)[:] = batch.embedded
        if self.experts:
            self.experts.begin_step()
        try:
            self._replay(program, batch, watch)
        except BaseException:
            if self.experts:
                self.experts.release_gpu()
            with suppress(RuntimeError):  # after a kernel's fault, every call fails
                self.device.wait("compute")
            raise
        self.kernel_launches += program.launches

    def _replay(self, program: Program, batch: Batch, watch: Watch | None) -> None:
        if program.graph and not watch:
            program.graph.launch()
            self._serve(program.turns, batch)
        else:
            for command, call in zip(program.commands, program.calls, strict=True):
                if isinstance(call, HostTurn):
                    self._serve([call], batch)
                else:
                    (watch(command, call) if watch else call)()
        self.device.wait("compute")

    def close(self) -> None:
        self.device.enter()
        for program in self._programs.values():
            if program.graph:
                program.graph.close()
        self._programs.clear()
        self.memory.close()
        if self.experts:
            self.experts.cpu.close()
        self.experts = None

    def _ends_in_ram(self) -> bool:
        """With only the outputs' rows. An MTP layer needs them all."""
        offload = self.blueprint.resources.offload
        return (
            self.blueprint.is_last
            and self.blueprint.drafts is None
            and offload is not None
            and offload.last == self.blueprint.layers[-1]
        )

    def _serve(self, turns: Sequence[HostTurn], batch: Batch) -> None:
        if self.experts and turns:
            self.device.is_idle("compute")  # under WSL2, asking is what sends the queued work
            self.experts.serve(turns, batch.tokens, batch.outputs)

    def _program(self, shape: StepShape) -> Program:
        if shape not in self._programs:
            if len(self._programs) == MOST_PROGRAMS:
                _, oldest = self._programs.popitem(last=False)
                if oldest.graph:
                    oldest.graph.close()
            self._programs[shape] = self._build(shape)
        self._programs.move_to_end(shape)
        return self._programs[shape]

    def _build(self, shape: StepShape) -> Program:
        commands = self.blueprint.record(shape)
        assert self.blueprint.arena_bytes() == self._sizes, f"{shape} outgrew the arenas"
        launches = [command for command in commands if isinstance(command, KernelLaunch)]
        self.device.prepare({launch.kernel for launch in launches})
        overlap = shape.rows <= MATVEC_ROWS
        calls = [
            command
            if isinstance(command, HostTurn)
            else self.memory.bind(command, early=overlap and isinstance(before, KernelLaunch))
            for before, command in zip([None, *commands], commands, strict=False)
        ]
        turns = [command for command in commands if isinstance(command, HostTurn)]
        program = Program(commands, calls, turns, len(launches))
        streams = self.experts and shape.rows > self.experts.most_rows
        if self.use_graphs and not shape.long_spans and not streams:
            try:
                program.graph = self.device.capture(
                    [c for c in calls if not isinstance(c, HostTurn)]
                )
            except CaptureError as error:
                log.warning("CUDA graphs cannot be captured (%s). Decoding will be slower.", error)
                self.use_graphs = False
        return program
