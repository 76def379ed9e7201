"""What the reference keeps between steps: pages of keys and values, and recurrent slots."""

from typing import NamedTuple

import numpy as np

from pintpot.core.kv_codecs import codec_for
from pintpot.core.ops import Attention, DeltaNet, Floats, Model
from pintpot.core.step import PAGE_TOKENS, Capacity


class Recurrence(NamedTuple):
    """One DeltaNet layer after some token. Never changed, so snapshots can share it."""

    window: Floats  # [taps - 1, channels]: the convolution's latest inputs
    memory: Floats  # [value heads, key, value]

    @classmethod
    def empty(cls, layer: DeltaNet) -> "Recurrence":
        memory = np.zeros((layer.value_heads, layer.head_size, layer.head_size), np.float32)
        return cls(np.zeros_like(layer.convolution[1:]), memory)


class State:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self.capacity = capacity
        self.keys: dict[Attention, Floats] = {}  # [page, token, head, size], as the codec rounds
        self.values: dict[Attention, Floats] = {}
        # For each slot, every state that it can be rewound to, the current one last.
        self.recurrences: dict[DeltaNet, list[list[Recurrence]]] = {}
        for layer in model.mixers:
            if isinstance(layer, Attention):
                for codec in capacity.key_codec, capacity.value_codec:
                    codec_for(codec, layer.head_size)
                shape = capacity.pages, PAGE_TOKENS, layer.kv_heads, layer.head_size
                self.keys[layer] = np.zeros(shape, np.float32)
                self.values[layer] = np.zeros(shape, np.float32)
            else:
                self.recurrences[layer] = [[Recurrence.empty(layer)] for _ in range(capacity.slots)]

    def paged(self) -> list[Floats]:
        return [*self.keys.values(), *self.values.values()]
