"""Queues a recorded step on its GPU, and computes its experts in RAM meanwhile.

The two sides hand each layer over in one of two ways. With stream memory operations, each sets a
flag that the other waits for, and a step is one graph. Without them, the host waits for an event,
and queues the rest of the step once it has the results, so the GPU never waits for the host.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from pintpot.backends.gpu.commands import (
    Buffer,
    Command,
    HostCall,
    KernelLaunch,
    WaitFlag,
    WriteFlag,
)
from pintpot.backends.gpu.device import (
    GRAPHS,
    MEMORY_OPERATIONS,
    OVERLAPPED_LAUNCHES,
    Call,
    CaptureError,
    Device,
    Graph,
)
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.backends.gpu.waiting import DeviceTimeoutError, watchdog
from pintpot.errors import DeviceError

log = logging.getLogger(__name__)

PROBE_SECONDS = 2.0
"""A launch that has not returned by then is waiting for the GPU."""

_HANDOVER = "handover"


@dataclass
class RecordedStep:
    launches: list[KernelLaunch]
    answers: list[Buffer]  # the flags that the GPU waits for
    actions: list[Call | list[HostCall]] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)

    def close(self) -> None:
        while self.graphs:
            self.graphs.pop().close()


class Replayer:
    def __init__(self, memory: DeviceMemory, experts: RamExperts | None) -> None:
        self._memory, self._device = memory, memory.device
        self._experts = experts
        if experts and MEMORY_OPERATIONS in self._device.features:
            try:
                _probe_memory_operations(self._device)
            except DeviceTimeoutError:
                raise  # the stream is stuck for good
            except (DeviceError, CaptureError) as error:
                self._device.features.remove(MEMORY_OPERATIONS)
                log.warning(
                    "Stream memory operations do not work here (%s), so events are used instead. "
                    "Decoding will be a little slower.",
                    getattr(error, "cause", str(error)),
                )

    def record(self, commands: Sequence[Command], overlap: bool, as_graph: bool) -> RecordedStep:
        """With `overlap`, a kernel may start before the one before it ends."""
        device = self._device
        launches = [command for command in commands if isinstance(command, KernelLaunch)]
        device.load({launch.kernel for launch in launches})
        step = RecordedStep(launches, [c.flag for c in commands if isinstance(c, WaitFlag)])
        overlap = overlap and OVERLAPPED_LAUNCHES in device.features
        as_graph = as_graph and GRAPHS in device.features
        if as_graph and MEMORY_OPERATIONS in device.features:
            on_gpu = [command for command in commands if not isinstance(command, HostCall)]
            on_host = [command for command in commands if isinstance(command, HostCall)]
            if self._capture(step, self._bind(on_gpu, overlap)):
                step.actions += [on_host] if on_host else []
                return step
            as_graph = False
        # A step that is not one graph is queued a layer at a time anyway, so flags gain nothing.
        for part in self._split(commands, overlap):
            if isinstance(part, HostCall):
                step.actions.append([part])
            elif not isinstance(part, list):
                step.actions.append(part)
            elif not (as_graph := as_graph and self._capture(step, part)):
                step.actions += part
        return step

    def queue(self, step: RecordedStep, tokens: int, outputs: int) -> None:
        """Returns once the host has done its part. The GPU may still be running."""
        try:
            for action in step.actions:
                if isinstance(action, list):
                    self._serve(step, action, tokens, outputs)
                else:
                    action()
        except BaseException as error:
            for flag in step.answers:  # or the GPU would wait for ever
                self._raise_flag(flag)
            if not isinstance(error, DeviceTimeoutError):
                with suppress(DeviceError):
                    self._device.synchronize("compute")
            raise

    def _serve(self, step: RecordedStep, calls: list[HostCall], tokens: int, outputs: int) -> None:
        def answered() -> int:  # from a slow disk, a sound step can take minutes
            return sum(int(self._memory.view(flag, 1)[0]) for flag in step.answers)

        assert self._experts
        self._device.is_idle("compute")  # under WSL2, asking sends the queued work
        serve = watchdog().watched("Computing the experts in RAM", self._experts.serve, answered)
        serve(calls, tokens, outputs)

    def _bind(self, commands: Sequence[Command], overlap: bool) -> list[Call]:
        return [
            self._memory.bind(command, early=overlap and isinstance(before, KernelLaunch))
            for before, command in pairwise([None, *commands])
            if command and not isinstance(command, HostCall)
        ]

    def _split(
        self, commands: Sequence[Command], overlap: bool
    ) -> Iterator[list[Call] | Call | HostCall]:
        """The runs of calls that could each be a graph, and the handovers by event between them."""
        request = None
        for is_handover, run in groupby(
            commands, lambda command: isinstance(command, WriteFlag | HostCall | WaitFlag)
        ):
            if not is_handover:
                yield self._bind(list(run), overlap)
                continue
            for command in run:
                if isinstance(command, WriteFlag):
                    request = command.flag
                    yield self._device.record_event(_HANDOVER, "compute")
                elif isinstance(command, HostCall):
                    assert request
                    yield self._awaiting(request)
                    yield command

    def _awaiting(self, request: Buffer) -> Call:
        def call() -> None:
            self._device.synchronize_event(_HANDOVER)
            self._raise_flag(request)

        return call

    def _raise_flag(self, flag: Buffer) -> None:
        self._memory.view(flag, 1)[0] = 1

    def _capture(self, step: RecordedStep, calls: Sequence[Call]) -> bool:
        try:
            step.graphs.append(self._device.capture(calls))
        except CaptureError as error:
            log.warning("%s. Decoding will be slower.", str(error))  # a record may be kept
            self._device.features.remove(GRAPHS)
            return False
        step.actions.append(step.graphs[-1].launch)
        return True


def _probe_memory_operations(device: Device) -> None:
    """One handover as a step makes it. Raises if the driver refuses it, or gets it wrong."""
    if GRAPHS not in device.features:
        return
    flags = device.allocate_host(8).view(np.uint32)
    wait, write = device.wait_flag(flags.ctypes.data), device.write_flag(flags.ctypes.data + 4)
    rescue = threading.Timer(PROBE_SECONDS, flags.put, [0, 1])
    with ExitStack() as stack:
        graph = stack.enter_context(closing(device.capture([wait, write])))
        stack.callback(device.synchronize, "compute")
        stack.callback(flags.put, 0, 1)
        stack.callback(rescue.cancel)
        rescue.start()
        graph.launch()
        if device.is_idle("compute") or flags.any():
            raise DeviceError("the GPU does not wait in the background")
    if not flags[1]:
        raise DeviceError("the GPU's write did not arrive")
