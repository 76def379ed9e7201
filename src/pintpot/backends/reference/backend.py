"""Runs the forward pass afresh for each span."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.reference.checks import check_step, check_transfer
from pintpot.backends.reference.ops import ReferenceOps
from pintpot.backends.reference.state import Recurrence, State
from pintpot.ops import Attention, DeltaNet, Floats, Model
from pintpot.step import PAGE_TOKENS, SHORT_SPAN, Capacity, Footprint, Span


def measure(model: Model, capacity: Capacity, threads: int) -> Footprint:
    """Pages and slots only: numpy allocates its temporaries as it goes."""
    page = slot = 0
    for layer in model.mixers:
        if isinstance(layer, Attention):
            page += 2 * PAGE_TOKENS * layer.kv_heads * layer.head_size * 4
        else:
            slot += (SHORT_SPAN + 1) * sum(part.nbytes for part in Recurrence.empty(layer))
    return Footprint(page, slot, scratch_bytes=0)


class ReferenceBackend:
    state_format = "reference-1"
    snapshot_grain = 0

    def __init__(self, model: Model, capacity: Capacity, threads: int = 1) -> None:
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        self.recurrent = any(isinstance(layer, DeltaNet) for layer in model.mixers)
        self._model = model
        self._state = State(model, capacity)
        footprint = measure(model, capacity, threads)
        self.page_bytes = footprint.page_bytes
        self.slot_bytes = footprint.slot_bytes + self.recurrent

    def preload(self) -> None:
        """Page faults are the least of this back end's costs."""

    def step(self, spans: Sequence[Span]) -> Floats:
        check_step(spans, self.capacity, self._model, self.recurrent)
        return np.concatenate([self._model.forward(ReferenceOps(self._state, s)) for s in spans])

    def copy_page(self, source: int, target: int) -> None:
        for pages in self._state.paged():
            pages[target] = pages[source]

    def copy_slot(self, source: int, target: int) -> None:
        for slots in self._state.recurrences.values():
            slots[target] = list(slots[source])

    def rewind(self, slot: int, tokens: int) -> None:
        for slots in self._state.recurrences.values():
            history = slots[slot]
            if not 0 <= tokens < len(history):
                raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
            del history[len(history) - tokens :]

    def export_page(self, page: int, out: NDArray[np.uint8]) -> None:
        check_transfer(page, self.capacity.pages, out, self.page_bytes)
        _pack([pages[page] for pages in self._state.paged()], out)

    def import_page(self, page: int, data: NDArray[np.uint8]) -> None:
        check_transfer(page, self.capacity.pages, data, self.page_bytes)
        _unpack(data, [pages[page] for pages in self._state.paged()])

    def export_slot(self, slot: int, out: NDArray[np.uint8]) -> None:
        """A byte for how far it can be rewound, then each layer's states, padded with the last."""
        if not self.recurrent:
            return
        check_transfer(slot, self.capacity.slots, out, self.slot_bytes)
        histories = [slots[slot] for slots in self._state.recurrences.values()]
        out[0] = len(histories[0]) - 1
        padded = [(each + each[-1:] * SHORT_SPAN)[: SHORT_SPAN + 1] for each in histories]
        _pack([part for each in padded for state in each for part in state], out[1:])

    def import_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        if not self.recurrent:
            return
        check_transfer(slot, self.capacity.slots, data, self.slot_bytes)
        if data[0] > SHORT_SPAN:
            raise ValueError("the saved slot is damaged")
        layers = self._state.recurrences
        padded = [[Recurrence.empty(layer) for _ in range(SHORT_SPAN + 1)] for layer in layers]
        _unpack(data[1:], [part for each in padded for state in each for part in state])
        for slots, history in zip(layers.values(), padded, strict=True):
            slots[slot] = history[: data[0] + 1]

    def close(self) -> None:
        for store in (self._state.keys, self._state.values, self._state.recurrences):
            store.clear()


def _pack(parts: Sequence[Floats], out: NDArray[np.uint8]) -> None:
    for part in parts:
        out[: part.nbytes] = part.astype("<f4").ravel().view(np.uint8)
        out = out[part.nbytes :]


def _unpack(data: NDArray[np.uint8], parts: Sequence[Floats]) -> None:
    for part in parts:
        part[...] = data[: part.nbytes].view("<f4").reshape(part.shape)
        data = data[part.nbytes :]
