"""Runs the forward pass afresh for each span."""

from collections.abc import Sequence

import numpy as np

from pintpot.backends.reference.checks import check_step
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
    def __init__(self, model: Model, capacity: Capacity, threads: int = 1) -> None:
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        self.recurrent = any(isinstance(layer, DeltaNet) for layer in model.mixers)
        self._model = model
        self._state = State(model, capacity)

    def preload(self) -> None:
        """Page faults are the least of this back end's costs."""

    def step(self, spans: Sequence[Span]) -> Floats:
        check_step(spans, self.capacity, self._model, self.recurrent)
        return np.concatenate([self._model.forward(ReferenceOps(self._state, s)) for s in spans])

    def copy_page(self, source: int, target: int) -> None:
        for pages in (*self._state.keys.values(), *self._state.values.values()):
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

    def close(self) -> None:
        for store in (self._state.keys, self._state.values, self._state.recurrences):
            store.clear()
