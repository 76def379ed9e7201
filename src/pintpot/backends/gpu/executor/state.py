"""The pages and slots of `step.Backend`, each of which lies partly on every device."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.cpu import CpuStage
from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import Journal
from pintpot.backends.gpu.executor.stage import Stage
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.sizes import slot_ring_length
from pintpot.core.ops import Attention, Floats, Model, keeps_slots
from pintpot.core.step import SHORT_SPAN, Capacity, Span, state_format

Bytes = NDArray[np.uint8]
_JOURNAL_BYTES = 8


class GpuState:
    """Exported, a page or slot is the CPU's part, each GPU's part, and a slot's `Journal`.

    An MTP layer's ring ends the last GPU's part, but is exported after the journal.
    """

    def __init__(
        self, model: Model, capacity: Capacity, first: CpuStage, stages: list[Stage]
    ) -> None:
        self.capacity, self._first, self._stages = capacity, first, stages
        self.recurrent = keeps_slots(model)
        self._ring_length, self._hidden_size = slot_ring_length(model), model.hidden_size
        self._ring_bytes = 4 * self._ring_length * model.hidden_size if model.mtp else 0
        self._journals = [Journal()] * capacity.slots
        slides = any(isinstance(mixer, Attention) and mixer.window for mixer in model.mixers)
        self.snapshot_alignment = 0 if first.recurrent or slides else tables.CHUNK
        plan = stages[0].plan
        self.state_format = state_format(plan.gpu.api, plan.layers.start, bool(model.mtp))
        gpus = [stage.plan.layout for stage in stages]
        self.page_bytes = first.page_bytes + sum(gpu.page_bytes for gpu in gpus)
        self.slot_bytes = first.slot_bytes + sum(gpu.slot_bytes for gpu in gpus)
        self.slot_bytes += _JOURNAL_BYTES * self.recurrent
        self.lends_pages = any(gpu.offload and gpu.offload.lent_pages for gpu in gpus)

    def _journal_of(self, span: Span) -> Journal:
        return self._journals[span.slot] if self.recurrent and span.start else Journal()

    def _advance(self, span: Span) -> None:
        if self.recurrent:
            count, cursor = len(span.tokens), self._journal_of(span).cursor
            cursor = (cursor + count) % self._ring_length
            self._journals[span.slot] = Journal(min(count, SHORT_SPAN), cursor)
            for _, target in span.snapshots:
                self._journals[target] = Journal()

    def last_hidden(self, slot: int) -> Floats:
        self._require_slot(slot)
        cell = (self._journals[slot].cursor - 1) % self._ring_length
        state, stage = np.empty(self._hidden_size, np.float32), self._stages[-1]
        stage.device.make_current()
        stage.memory.read(self._ring(slot).at(cell * self._hidden_size), state.view(np.uint8))
        return state

    def _ring(self, slot: int) -> Buffer:
        layout = self._stages[-1].plan.layout
        assert layout.mtp
        return layout.mtp.rings.at(slot * layout.slot_bytes // 4)

    def free_pages(self, pages: NDArray[np.int32]) -> None:
        for stage in self._stages:
            if stage.experts and stage.experts.lent:
                stage.experts.lent.lend(pages)

    def _take_back(self, *pages: int) -> None:
        for stage in self._stages:
            if stage.experts and stage.experts.lent:
                stage.device.make_current()
                stage.experts.lent.take_back(np.array(pages, np.int32))

    def copy_page(self, source: int, target: int) -> None:
        self._first.copy_page(source, target)
        self._take_back(source, target)
        self._copy("pages", source, target)

    def copy_slot(self, source: int, target: int) -> None:
        if self.recurrent:
            self._require_slot(source, target)
            self._first.copy_slot(source, target)
            self._copy("slots", source, target)
            self._journals[target] = self._journals[source]

    def rewind(self, slot: int, tokens: int) -> None:
        if self.recurrent:
            self._require_slot(slot)
            held, cursor = self._journals[slot]
            if not 0 <= tokens <= held:
                raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
            self._first.rewind(slot, tokens)
            self._journals[slot] = Journal(held - tokens, (cursor - tokens) % self._ring_length)

    def export_page(self, page: int, out: Bytes) -> None:
        _require_size(out, self.page_bytes, written=True)
        self._first.export_page(page, out[: self._first.page_bytes])
        self._take_back(page)
        self._transfer("pages", page, out[self._first.page_bytes :], to_gpu=False)

    def import_page(self, page: int, data: Bytes) -> None:
        _require_size(data, self.page_bytes)
        self._first.import_page(page, data[: self._first.page_bytes])
        self._take_back(page)
        self._transfer("pages", page, data[self._first.page_bytes :], to_gpu=True)

    def export_slot(self, slot: int, out: Bytes) -> None:
        _require_size(out, self.slot_bytes, written=True)
        if self.recurrent:
            self._require_slot(slot)
            self._first.export_slot(slot, out[: self._first.slot_bytes])
            self._transfer("slots", slot, out[self._first.slot_bytes :], to_gpu=False)
            tail = out[-_JOURNAL_BYTES - self._ring_bytes :]
            tail[_JOURNAL_BYTES:] = tail[: self._ring_bytes]
            tail[:_JOURNAL_BYTES] = np.array(self._journals[slot], "<i4").view(np.uint8)

    def import_slot(self, slot: int, data: Bytes) -> None:
        _require_size(data, self.slot_bytes)
        if self.recurrent:
            self._require_slot(slot)
            tail = data[-_JOURNAL_BYTES - self._ring_bytes :]
            journal = Journal(*np.frombuffer(tail[:_JOURNAL_BYTES].tobytes(), "<i4").tolist())
            if not (0 <= journal.tokens <= SHORT_SPAN and 0 <= journal.cursor < self._ring_length):
                raise ValueError("the slot's journal is damaged")
            self._first.import_slot(slot, data[: self._first.slot_bytes])
            self._transfer("slots", slot, data[self._first.slot_bytes :], to_gpu=True)
            if self._ring_bytes:
                self._stages[-1].memory.write(self._ring(slot), tail[_JOURNAL_BYTES:])
            self._journals[slot] = journal

    def _require_slot(self, *slots: int) -> None:
        if not all(0 <= slot < self.capacity.slots for slot in slots):
            raise ValueError("no such slot")

    def _parts(self, arena: str) -> Iterator[tuple[DeviceMemory, int]]:
        """Makes current each GPU that has a part of a page or slot, and gives the part's size."""
        for stage in self._stages:
            layout = stage.plan.layout
            if size := layout.page_bytes if arena == "pages" else layout.slot_bytes:
                stage.device.make_current()
                yield stage.memory, size

    def _copy(self, arena: str, source: int, target: int) -> None:
        for memory, size in self._parts(arena) if source != target else ():
            to, start = (Buffer(arena, index * size, "u8") for index in (target, source))
            memory.run(Copy(to, start, size))

    def _transfer(self, arena: str, index: int, data: Bytes, to_gpu: bool) -> None:
        for memory, size in self._parts(arena):
            transfer = memory.write if to_gpu else memory.read
            transfer(Buffer(arena, index * size, "u8"), data[:size])
            data = data[size:]


def _require_size(data: Bytes, size: int, written: bool = False) -> None:
    usable = data.flags.c_contiguous and (data.flags.writeable or not written)
    if not usable or data.dtype != np.uint8 or data.shape != (size,):
        raise ValueError(f"saved state must be {size} contiguous bytes")
