"""The contract between the engine and a back end: sequences in, logits out.

Prefill chunks, decode and the checking of drafts are all one kind of step. A back end may also
sample: see `candidates.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.core.placement import Usage

PAGE_TOKENS = 64
"""Tokens in one page of the KV cache."""

SHORT_SPAN = 8
"""A span of at most this many tokens is short: on the CPU, each of its tokens gives the same bits
as it would alone. Any span can be rewound by up to this many tokens."""

EMBEDDED = -1
"""In place of a token id: take the span's next row of `embeddings`."""

MTP_FORMAT = "+mtp-1"
"""Ends the `state_format` of a back end that has an MTP layer."""


def state_format(kind: str, cpu_layers: int = 0, mtp: bool = False) -> str:
    """For `Backend.state_format`. A GPU's `kind` is its API, and `cpu_layers` run before it."""
    name = {"reference": "reference-1", "cpu": "cpu-1", "cuda": "gpu-1", "vulkan": "vulkan-1"}[kind]
    if cpu_layers:
        name += f"+{state_format('cpu')}x{cpu_layers}"
    return name + MTP_FORMAT * mtp


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Span:
    """One sequence's new tokens in a step.

    Recurrent state does not depend on `start`, except that 0 empties it: a slot carries on from
    wherever it left off. A sliding window is addressed by cache index, though, so with one `start`
    is 0 or where the slot left off. Any other gives wrong logits, never an access out of bounds.
    """

    tokens: NDArray[np.int32]
    start: int  # cache index of the first; at 0 the slot starts from empty state
    pages: NDArray[np.int32]  # the sequence's pages in order, covering start + len(tokens)
    slot: int  # recurrent state; models without any ignore it
    outputs: int = 1  # how many of the last tokens need logits
    positions: NDArray[np.int32] | None = None  # [tokens, 3]; by default the cache index, thrice
    embeddings: NDArray[np.float32] | None = None  # [EMBEDDED tokens, hidden]
    # (count, target): the target slot gets the recurrent state after that many of these tokens,
    # and cannot be rewound. See `Backend.snapshot_alignment`.
    snapshots: tuple[tuple[int, int], ...] = ()
    as_long: bool = False  # on the CPU, give the bits of a long span, however short it is
    # Above 0, only the logits of `adjusted` and the best `top_k` of the rest are needed, and any
    # other may be -inf. See `Backend.uses_top_k`.
    top_k: int = 0
    adjusted: NDArray[np.int32] | None = None  # the tokens whose logits the sampler will change


class Draft(NamedTuple):
    """The MTP layer's prediction of what follows a token."""

    tokens: NDArray[np.int32]
    probabilities: NDArray[np.float32]  # of each, by the layer, given those before it


@dataclass(frozen=True)
class Capacity:
    """What a back end's arenas are sized for, once, at start."""

    pages: int
    slots: int
    step_tokens: int
    step_spans: int
    step_outputs: int
    key_codec: str = "f16"
    value_codec: str = "f16"


@dataclass(frozen=True)
class Footprint:
    """Bytes of a back end's arenas, for some capacity."""

    page_bytes: int  # one page, over all layers
    slot_bytes: int  # one slot, over all layers; 0 if the model has no recurrent state
    scratch_bytes: int

    def usage(self, capacity: Capacity, weights: int = 0) -> Usage:
        pages, slots = capacity.pages * self.page_bytes, capacity.slots * self.slot_bytes
        return Usage(weights, pages, slots, self.scratch_bytes)


class Backend(Protocol):
    """Runs one model. Calls come from one thread at a time."""

    capacity: Capacity
    vocab_size: int
    recurrent: bool  # whether slots hold anything
    # A span's snapshots lie at positive multiples of this, at least SHORT_SPAN tokens before its
    # end. At 0 a recurrent model refuses them: end the span there, and copy the slot.
    snapshot_alignment: int
    # Names the layout of exported bytes, and its version. They are valid only under the same
    # name, with the same weights and KV codecs. The rest of the capacity may differ.
    # With an MTP layer, MTP_FORMAT is added to the name, and the layer's bytes to the end of each
    # page and slot. Zeros are valid there: they only make the drafts worse.
    state_format: str
    page_bytes: int  # of an exported page, which need not be its `Footprint`
    slot_bytes: int  # of an exported slot; 0 if slots hold nothing
    # The ids that only a `full_vocab` draft can have. None if no MTP layer is loaded.
    rare_tokens: range | None
    uses_top_k: bool = False  # whether a step is faster when each span has a `top_k`
    lends_pages: bool = False  # whether decode is faster when more pages are free

    def preload(self) -> None:
        """Start reading mapped weights in, and return. Call it only if they fit in memory."""

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Append each span to its pages and slot, and return logits [outputs of all spans, vocab].

        A model with a `Pooling` gives hidden states instead, [outputs, hidden].
        Rows are in the order of `spans`. They are the caller's to change, until the next step.
        No two spans may share a slot, or a page that either writes. Raises ValueError, with
        nothing changed, if the step exceeds the capacity or an id is out of range.
        """

    def draft(
        self,
        spans: Sequence[Span],
        counts: Sequence[int],
        floor: float = 0,
        full_vocab: bool = False,
    ) -> list[Draft]:
        """For each span, up to its count of the likeliest tokens to follow it, one after another.

        A span is the one token that its sequence would step next, and not the sequence's first.
        Its pages must be its own from `start` to `start + count`: the MTP layer writes there, until
        a step overwrites that. Nothing else changes, not even the last step's logits. A draft ends
        after the token that takes the product of its probabilities below `floor`. Any number of
        spans may come at once. Every step keeps the layer ready, so draft whenever you like.
        """

    def free_pages(self, pages: NDArray[np.int32]) -> None:
        """Nothing needs what these hold. Called only if `lends_pages`.

        The back end may use their memory, until a call names them again. All are free at start.
        """
        return

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page's keys and values, in every layer."""

    def copy_slot(self, source: int, target: int) -> None:
        """Snapshot or restore recurrent state. The copy can be rewound as far as the source."""

    def rewind(self, slot: int, tokens: int) -> None:
        """Forget the slot's last `tokens` tokens, with no recomputing.

        In all, a slot can go back min(SHORT_SPAN, length of its last span) tokens; further raises
        ValueError. Pages need no rewinding: the next span's `start` overwrites them.
        """

    def export_page(self, page: int, out: NDArray[np.uint8]) -> None:
        """Write the page's keys and values into `out`, a contiguous array of `page_bytes`.

        This and the next three raise ValueError, with nothing changed, on a wrong size or index.
        """

    def import_page(self, page: int, data: NDArray[np.uint8]) -> None:
        """Make the page what was exported. `data` may be read-only, and is not kept.

        Damaged bytes give wrong logits, never an access out of bounds: checksum stored ones.
        """

    def export_slot(self, slot: int, out: NDArray[np.uint8]) -> None:
        """Write the slot's recurrent state into `out`, a contiguous array of `slot_bytes`."""

    def import_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        """Make the slot what was exported. It can be rewound as far as that one could.

        Damaged bytes give wrong logits or ValueError, never an access out of bounds.
        """

    def close(self) -> None:
        """Stop threads and free the arenas."""
