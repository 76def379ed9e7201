"""The last GPU's pass through the MTP layer, and where its inputs and results lie on the host."""

from typing import Any

import numpy as np

from pintpot.backends import drafting
from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.executor.platform import KernelSet, SamplingRecorder
from pintpot.backends.gpu.executor.tables import DRAFT_BLOCK
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.sizes import cdiv, row_stride
from pintpot.core.ops import Drafter, Floats


class MtpPass:
    def __init__(self, mtp: Drafter, layout: MemoryLayout, kernels: KernelSet) -> None:
        self._mtp, self._width, self._weights = mtp, mtp.head.shape[1], layout.weights
        self._samples = kernels.samples
        self._stride = kernels.operand_stride(self._width)
        self._max_rows = rows = drafting.max_rows(layout.capacity)
        self._heads = {full_vocab: drafting.heads(mtp, full_vocab) for full_vocab in (False, True)}
        self._states = layout.host.take("fp32", rows * self._stride)
        strides = [sum(row_stride(len(part)) for part in parts) for parts in self._heads.values()]
        self._logits = layout.host.take("fp32", rows * max(strides))

    def shapes(self) -> list[StepShape]:
        """Enough to name every kernel, the largest among them."""
        counts = {min(rows, self._max_rows) for rows in (1, 2, 4, 8)}
        shapes = [StepShape.of_draft(n, full) for n in sorted(counts) for full in (False, True)]
        return shapes + [shape._replace(sampling=1) for shape in shapes if self._samples]

    def record(self, ops: SamplingRecorder, shape: StepShape, previous: Any) -> None:
        states = self._mtp.advance(ops, previous)
        results = []
        for part, place in self._places(shape):
            head = self._heads[shape.full_vocab][part]
            self._weights.alias(head, self._mtp.head, part.start)
            results.append((ops.project(states, head)[0], place))
        for logits, place in results:
            (ops.send_likeliest if shape.sampling else ops.send)(logits, place)
        ops.send(states, self._states)

    def states(self, memory: DeviceMemory, shape: StepShape) -> Floats:
        """An operand's floats come first."""
        return memory.view(self._states, shape.rows, self._stride)[:, : self._width]

    def logits(self, memory: DeviceMemory, shape: StepShape) -> Floats:
        parts = [
            memory.view(place, shape.rows, row_stride(len(part)))[:, : len(part)]
            for part, place in self._places(shape)
        ]
        return np.concatenate(parts, axis=1)

    def likeliest(self, memory: DeviceMemory, shape: StepShape) -> list[tuple[int, float]]:
        """See `DraftingBackend.mtp_predict`. Only for a shape with `sampling`."""
        parts, first = [], 0
        for part, place in self._places(shape):
            blocks = memory.view(place, shape.rows, cdiv(len(part), DRAFT_BLOCK), 3)
            parts.append(blocks + np.array([first, 0, 0]))
            first += len(part)
        found = []
        for row in np.concatenate(parts, axis=1):
            columns, peaks, sums = row.T
            best, chance = drafting.likeliest(peaks, sums)
            found.append((int(columns[best]), chance))
        return found

    def _places(self, shape: StepShape) -> list[tuple[range, Buffer]]:
        places, place = [], self._logits
        for part in self._heads[shape.full_vocab]:
            places.append((part, place))
            place = place.at(shape.rows * row_stride(len(part)))
        return places
