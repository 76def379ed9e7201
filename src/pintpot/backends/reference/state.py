"""What the reference keeps between steps: KV pages, windows, DeltaNet and MTP states."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.core.kv_codecs import codec_for
from pintpot.core.ops import Attention, DeltaNet, Floats, Model
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Capacity, Span


class DeltaNetState(NamedTuple):
    """One DeltaNet layer after some token. Never changed, so snapshots can share it."""

    conv_state: Floats  # [taps - 1, channels]: the convolution's latest inputs
    state: Floats  # [value heads, key, value]

    @classmethod
    def empty(cls, layer: DeltaNet) -> "DeltaNetState":
        state = np.zeros((layer.value_heads, layer.head_size, layer.head_size), np.float32)
        return cls(np.zeros_like(layer.convolution[1:]), state)


class Windows:
    """Each slot's sliding layers. Cache index i is at i % (window + SHORT_SPAN) of its ring."""

    def __init__(self, model: Model, slots: int) -> None:
        self.rings: dict[Attention, Floats] = {  # [slot, token, keys or values, head, size]
            layer: np.zeros(
                (slots, layer.window + SHORT_SPAN, 2, layer.kv_heads, layer.head_size), np.float32
            )
            for layer in model.mixers
            if isinstance(layer, Attention) and layer.window
        }
        self.rewindable = [0] * slots
        floats = sum(math.prod(rings.shape[1:]) for rings in self.rings.values())
        self.slot_bytes = 4 * floats + bool(floats)

    def extend(self, layer: Attention, span: Span, *new: Floats) -> list[Floats]:
        """Stores the span's keys and values. Returns each from its first row's window on."""
        ring, end = self.rings[layer][span.slot], span.start + len(span.tokens)
        index = np.arange(max(span.start - layer.window + 1, 0), end) % len(ring)
        both = np.concatenate([ring[index[: -len(span.tokens)]], np.stack(new, axis=1)])
        ring[index[-len(ring) :]] = both[-len(ring) :]
        self.rewindable[span.slot] = min(len(span.tokens), SHORT_SPAN)
        return list(both.swapaxes(0, 1))

    def copy(self, source: int, target: int) -> None:
        for rings in self.rings.values():
            rings[target], self.rewindable[target] = rings[source], self.rewindable[source]

    def rewind(self, slot: int, tokens: int) -> None:
        if self.rings:
            if not 0 <= tokens <= self.rewindable[slot]:
                raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
            self.rewindable[slot] -= tokens

    def export(self, slot: int, out: NDArray[np.uint8]) -> None:
        if self.rings:
            out[0] = self.rewindable[slot]
            pack([rings[slot] for rings in self.rings.values()], out[1:])

    def restore(self, slot: int, data: NDArray[np.uint8]) -> None:
        if self.rings:
            self.rewindable[slot] = min(int(data[0]), SHORT_SPAN)
            unpack(data[1:], [rings[slot] for rings in self.rings.values()])


class State:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self.capacity = capacity
        self.keys: dict[Attention, Floats] = {}  # [page, token, head, size], as the codec rounds
        self.values: dict[Attention, Floats] = {}
        # For each slot, every state that it can be rewound to, the current one last.
        self.delta_net: dict[DeltaNet, list[list[DeltaNetState]]] = {}
        self.windows = Windows(model, capacity.slots)
        for layer in model.mixers:
            if isinstance(layer, Attention):
                for codec in capacity.key_codec, capacity.value_codec:
                    codec_for(codec, layer.head_size)
                if layer.window:
                    continue
                shape = capacity.pages, PAGE_TOKENS, layer.kv_heads, layer.head_size
                self.keys[layer] = np.zeros(shape, np.float32)
                self.values[layer] = np.zeros(shape, np.float32)
            else:
                self.delta_net[layer] = [
                    [DeltaNetState.empty(layer)] for _ in range(capacity.slots)
                ]

    def extend(self, layer: Attention, span: Span, *new: Floats) -> list[Floats]:
        """Stores the span's keys and values. Returns each for the whole sequence."""
        index, whole = np.arange(span.start, span.start + len(span.tokens)), []
        for pages, rows in zip((self.keys[layer], self.values[layer]), new, strict=True):
            pages[span.pages[index // PAGE_TOKENS], index % PAGE_TOKENS] = rows
            whole.append(pages[span.pages].reshape(-1, *rows.shape[1:])[: index[-1] + 1])
        return whole


class MtpStates:
    """Each slot's last SHORT_SPAN + 1 hidden states in order, and how far it can be rewound."""

    def __init__(self, slots: int, width: int) -> None:
        self.states = np.zeros((slots, SHORT_SPAN + 1, width), np.float32)
        self.rewindable = [0] * slots
        self.slot_bytes: int = (SHORT_SPAN + 1) * width * 4 + 1

    def extend(self, span: Span, rows: Floats) -> Floats:
        """Returns the state before each row."""
        before = self.states[span.slot]
        history = np.vstack([before if span.start else np.zeros_like(before), rows])
        self.states[span.slot] = history[-SHORT_SPAN - 1 :]
        self.rewindable[span.slot] = min(len(rows), SHORT_SPAN)
        return history[SHORT_SPAN:-1]

    def copy(self, source: int, target: int) -> None:
        self.states[target], self.rewindable[target] = self.states[source], self.rewindable[source]

    def rewind(self, slot: int, tokens: int) -> None:
        if not 0 <= tokens <= self.rewindable[slot]:
            raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
        self.states[slot] = np.roll(self.states[slot], tokens, axis=0)
        self.rewindable[slot] -= tokens

    def export(self, slot: int, out: NDArray[np.uint8]) -> None:
        """The last byte counts down from SHORT_SPAN, so that zeros allow any rewind."""
        out[:-1] = self.states[slot].astype("<f4").ravel().view(np.uint8)
        out[-1] = SHORT_SPAN - self.rewindable[slot]

    def restore(self, slot: int, data: NDArray[np.uint8]) -> None:
        self.states[slot] = np.frombuffer(data[:-1].tobytes(), "<f4").reshape(SHORT_SPAN + 1, -1)
        self.rewindable[slot] = max(SHORT_SPAN - int(data[-1]), 0)


def pack(parts: Sequence[Floats], out: NDArray[np.uint8]) -> None:
    for part in parts:
        out[: part.nbytes] = part.astype("<f4").ravel().view(np.uint8)
        out = out[part.nbytes :]


def unpack(data: NDArray[np.uint8], parts: Sequence[Floats]) -> None:
    for part in parts:
        part[...] = data[: part.nbytes].view("<f4").reshape(part.shape)
        data = data[part.nbytes :]
