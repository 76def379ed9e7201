"""The last GPU's pass through the MTP layer, and where its inputs and results lie on the host."""

from pintpot.backends import drafting
from pintpot.backends.gpu.cuda.record import CudaRecorder, Recording, Resources
from pintpot.backends.gpu.cuda.record.recording import Value
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.commands import Buffer, Copy
from pintpot.backends.gpu.executor.memory import DeviceMemory
from pintpot.backends.gpu.executor.sizes import operand_stride, row_stride
from pintpot.core.ops import Drafter, Floats


class MtpPass:
    def __init__(self, mtp: Drafter, has: Resources) -> None:
        self.mtp, self._width = mtp, mtp.head.shape[1]
        self._most_rows = most = drafting.most_rows(has.capacity)
        self._heads = {wide: drafting.heads(mtp, wide) for wide in (False, True)}
        self._states = has.host.take("fp32", most * operand_stride(self._width))
        strides = [sum(row_stride(len(rows)) for rows in parts) for parts in self._heads.values()]
        self._logits = has.host.take("fp32", most * max(strides))

    def shapes(self) -> list[StepShape]:
        """Enough to name every kernel, the largest among them."""
        counts = {min(rows, self._most_rows) for rows in (1, 2, 4, 8)}
        return [StepShape.of_draft(rows, wide) for rows in sorted(counts) for wide in (False, True)]

    def record(self, to: Recording, ops: CudaRecorder, previous: Value) -> None:
        states, rows = self.mtp.advance(ops, previous), to.shape.rows
        copies = [Copy(self._states, states.buffer, 4 * rows * operand_stride(self._width))]
        for part, place in self._places(to.shape):
            head = self._heads[to.shape.wide][part]
            to.store.alias(head, self.mtp.head, part.start)
            (logits,) = ops.project(states, head)
            copies.append(Copy(place, logits.buffer, 4 * rows * logits.stride))
        to.commands += copies

    def results(self, memory: DeviceMemory, shape: StepShape) -> tuple[Floats, list[Floats]]:
        """The states, and the logits of each part of the head. An operand's floats come first."""
        states = memory.view(self._states, shape.rows, operand_stride(self._width))
        logits = [
            memory.view(place, shape.rows, row_stride(len(part)))[:, : len(part)]
            for part, place in self._places(shape)
        ]
        return states[:, : self._width], logits

    def _places(self, shape: StepShape) -> list[tuple[range, Buffer]]:
        places, place = [], self._logits
        for part in self._heads[shape.wide]:
            places.append((part, place))
            place = place.at(shape.rows * row_stride(len(part)))
        return places
