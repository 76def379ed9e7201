"""The last GPU's pass through the MTP layer, and where its inputs and results lie on the host."""

from typing import Any

from pintpot.backends import drafting
from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.executor.platform import KernelSet, Recorder
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.sizes import row_stride
from pintpot.core.ops import Drafter, Floats


class MtpPass:
    def __init__(self, mtp: Drafter, layout: MemoryLayout, kernels: KernelSet) -> None:
        self._mtp, self._width, self._weights = mtp, mtp.head.shape[1], layout.weights
        self._stride = kernels.operand_stride(self._width)
        self._max_rows = rows = drafting.max_rows(layout.capacity)
        self._heads = {full_vocab: drafting.heads(mtp, full_vocab) for full_vocab in (False, True)}
        self._states = layout.host.take("fp32", rows * self._stride)
        strides = [sum(row_stride(len(part)) for part in parts) for parts in self._heads.values()]
        self._logits = layout.host.take("fp32", rows * max(strides))

    def shapes(self) -> list[StepShape]:
        """Enough to name every kernel, the largest among them."""
        counts = {min(rows, self._max_rows) for rows in (1, 2, 4, 8)}
        return [StepShape.of_draft(rows, full) for rows in sorted(counts) for full in (False, True)]

    def record(self, ops: Recorder, shape: StepShape, previous: Any) -> None:
        states = self._mtp.advance(ops, previous)
        results = [(states, self._states)]
        for part, place in self._places(shape):
            head = self._heads[shape.full_vocab][part]
            self._weights.alias(head, self._mtp.head, part.start)
            results.append((ops.project(states, head)[0], place))
        for rows, place in results:
            ops.send(rows, place)

    def results(self, memory: DeviceMemory, shape: StepShape) -> tuple[Floats, list[Floats]]:
        """The states, and the logits of each part of the head. An operand's floats come first."""
        states = memory.view(self._states, shape.rows, self._stride)
        logits = [
            memory.view(place, shape.rows, row_stride(len(part)))[:, : len(part)]
            for part, place in self._places(shape)
        ]
        return states[:, : self._width], logits

    def _places(self, shape: StepShape) -> list[tuple[range, Buffer]]:
        places, place = [], self._logits
        for part in self._heads[shape.full_vocab]:
            places.append((part, place))
            place = place.at(shape.rows * row_stride(len(part)))
        return places
