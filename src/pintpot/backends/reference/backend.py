"""Runs the forward pass afresh for each span."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot.backends import drafting
from pintpot.backends.reference.checks import check_step, check_transfer
from pintpot.backends.reference.ops import ReferenceOps
from pintpot.backends.reference.state import DeltaNetState, MtpStates, State, Windows, pack, unpack
from pintpot.core.ops import DeltaNet, Floats, Model, keeps_slots
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Capacity, Footprint, Span, state_format


def measure(model: Model, capacity: Capacity, threads: int) -> Footprint:
    """Pages and slots only: numpy allocates its temporaries as it goes."""
    page, slot = 0, MtpStates(0, model.hidden_size).slot_bytes if model.mtp else 0
    for layer in [*model.mixers, *([model.mtp.attention] if model.mtp else [])]:
        if isinstance(layer, DeltaNet):
            slot += (SHORT_SPAN + 1) * sum(part.nbytes for part in DeltaNetState.empty(layer))
        elif not layer.window:
            page += 2 * PAGE_TOKENS * layer.kv_heads * layer.head_size * 4
    return Footprint(page, slot + Windows(model, 0).slot_bytes, scratch_bytes=0)


class ReferenceBackend(drafting.DraftingBackend):
    snapshot_alignment = 0

    def __init__(self, model: Model, capacity: Capacity, threads: int = 1) -> None:
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        has_delta_net = any(isinstance(layer, DeltaNet) for layer in model.mixers)
        self.recurrent = keeps_slots(model)
        self.rare_tokens = model.mtp.rare if model.mtp else None
        self._model = model
        self._state = State(model, capacity)
        footprint = measure(model, capacity, threads)
        self.page_bytes = footprint.page_bytes
        self.slot_bytes = footprint.slot_bytes + has_delta_net
        self._mtp_states = MtpStates(capacity.slots, model.hidden_size) if model.mtp else None
        self._paged = [*self._state.keys.values(), *self._state.values.values()]
        self.state_format = state_format("reference", mtp=bool(model.mtp))
        if mtp := model.mtp:
            shape = capacity.pages, PAGE_TOKENS, mtp.attention.kv_heads, mtp.attention.head_size
            for store in (self._state.keys, self._state.values):
                store[mtp.attention] = np.zeros(shape, np.float32)
                self._paged.append(store[mtp.attention])

    def preload(self) -> None:
        """Page faults are the least of this back end's costs."""

    def step(self, spans: Sequence[Span]) -> Floats:
        check_step(spans, self.capacity, self._model, self.recurrent)
        each = [ReferenceOps(self._state, span, self._mtp_states) for span in spans]
        return np.concatenate([self._model.forward(ops) for ops in each])

    def last_hidden(self, slot: int) -> Floats:
        if not (self._mtp_states and 0 <= slot < self.capacity.slots):
            raise ValueError("no such slot")
        return np.asarray(self._mtp_states.states[slot, -1])

    def mtp_forward(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, Floats]:
        mtp = self._model.mtp
        assert mtp
        check_step(spans, self.capacity, self._model, self.recurrent)
        heads = drafting.heads(mtp, full_vocab).values()
        states, logits = [], []
        for span, before in zip(spans, previous, strict=True):
            ops = ReferenceOps(self._state, span)
            states.append(mtp.advance(ops, before[None]))
            logits.append(np.hstack(ops.project(states[-1], *heads)))
        return np.vstack(states), np.vstack(logits)

    def copy_page(self, source: int, target: int) -> None:
        for pages in self._paged:
            pages[target] = pages[source]

    def copy_slot(self, source: int, target: int) -> None:
        for slots in self._state.delta_net.values():
            slots[target] = list(slots[source])
        self._state.windows.copy(source, target)
        if self._mtp_states:
            self._mtp_states.copy(source, target)

    def rewind(self, slot: int, tokens: int) -> None:
        histories = [slots[slot] for slots in self._state.delta_net.values()]
        if not all(0 <= tokens < len(history) for history in histories):
            raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
        self._state.windows.rewind(slot, tokens)
        if self._mtp_states:
            self._mtp_states.rewind(slot, tokens)
        for history in histories:
            del history[len(history) - tokens :]

    def export_page(self, page: int, out: NDArray[np.uint8]) -> None:
        check_transfer(page, self.capacity.pages, out, self.page_bytes)
        pack([pages[page] for pages in self._paged], out)

    def import_page(self, page: int, data: NDArray[np.uint8]) -> None:
        check_transfer(page, self.capacity.pages, data, self.page_bytes)
        unpack(data, [pages[page] for pages in self._paged])

    def export_slot(self, slot: int, out: NDArray[np.uint8]) -> None:
        """Any windows, a byte for how far it can be rewound, then each DeltaNet's last states."""
        if not self.recurrent:
            return
        check_transfer(slot, self.capacity.slots, out, self.slot_bytes)
        self._state.windows.export(slot, out)
        out = out[self._state.windows.slot_bytes :]
        if self._mtp_states:
            self._mtp_states.export(slot, out[-self._mtp_states.slot_bytes :])
        histories = [slots[slot] for slots in self._state.delta_net.values()]
        if not histories:
            return
        out[0] = len(histories[0]) - 1
        padded = [(each + each[-1:] * SHORT_SPAN)[: SHORT_SPAN + 1] for each in histories]
        pack([part for each in padded for state in each for part in state], out[1:])

    def import_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        if not self.recurrent:
            return
        check_transfer(slot, self.capacity.slots, data, self.slot_bytes)
        layers, windows = self._state.delta_net, self._state.windows
        rings, data = np.split(data, [windows.slot_bytes])
        if layers and data[0] > SHORT_SPAN:
            raise ValueError("the saved slot is damaged")
        windows.restore(slot, rings)
        if self._mtp_states:
            self._mtp_states.restore(slot, data[-self._mtp_states.slot_bytes :])
        padded = [[DeltaNetState.empty(layer) for _ in range(SHORT_SPAN + 1)] for layer in layers]
        unpack(data[1:], [part for each in padded for state in each for part in state])
        for slots, history in zip(layers.values(), padded, strict=True):
            slots[slot] = history[: data[0] + 1]

    def close(self) -> None:
        for store in (self._state.keys, self._state.values, self._state.delta_net, self._paged):
            store.clear()
        self._state.windows.rings.clear()
