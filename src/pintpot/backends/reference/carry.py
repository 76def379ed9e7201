"""The hidden states that the reference keeps in each slot, for an MTP layer."""

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Floats
from pintpot.core.step import SHORT_SPAN, Span


class MtpStates:
    """Each slot's last SHORT_SPAN + 1 states, the latest last, and how far it can be rewound."""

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
