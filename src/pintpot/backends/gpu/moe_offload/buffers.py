"""The memory that one GPU needs for experts that live in RAM.

A step of up to HOST_ROWS rows sends its routing to the CPU, which computes the experts that the
GPU's cache lacks. A longer step streams every expert to the GPU instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Arena, Buffer
from pintpot.backends.gpu.sizes import BLOCK_BITS, cdiv
from pintpot.backends.gpu.weights import WeightStore
from pintpot.core.ops import Experts
from pintpot.core.tensor import Tensor

HOST_ROWS = 256
STREAM_BYTES = 64 << 20
STREAM_BUFFERS = 3
"""One is read while the others fill, so the bus stays busy during the mixers too."""

MAX_ADMISSIONS = 64
"""Experts that can be copied into the cache after one step."""

PLACE_BYTES = 256
"""The unit of a place in the cache."""


@dataclass(frozen=True, eq=False)
class ExpertPool:
    """Entries for the experts of those layers whose experts have one type and size.

    An entry holds an expert's three matrices, end to end.
    """

    layers: tuple[int, ...]  # among those in RAM
    places: NDArray[np.int32]  # where each entry starts
    entry_length: int  # in places
    stacks: tuple[Buffer, ...]  # the gate, up and down matrices of an entry at place 0
    incoming: Buffer  # on the host: the places of the experts being copied
    place_bytes: tuple[int, ...] = (PLACE_BYTES,) * 3  # for each of the stacks

    @property
    def size(self) -> int:
        """With every page lent."""
        return len(self.places)


class OffloadBuffers:
    def __init__(
        self,
        layers: Mapping[int, Experts],
        cache_bytes: int,
        step_rows: int,
        weights: WeightStore,
        fixed: Arena,
        host: Arena,
        drafts: Experts | None = None,
        lent: tuple[int, int] = (0, 0),
    ) -> None:
        """`layers` are by their numbers in the model. `fixed` is the GPU's, `host` is pinned.

        `drafts` are an MTP layer's experts. They come last, and the cache never holds any.
        `lent` is the count and the size of the KV pages that the cache may use while they are free.
        """
        self.drafts, self.weights = drafts, weights
        self.lent_pages, self.page_bytes = lent
        self.layers = [*layers.values(), *([drafts] if drafts else [])]
        self.numbers = {experts: number for number, experts in enumerate(self.layers)}
        self.last = max(layers)
        self.experts, self.hidden = self.layers[0].router.shape
        self.used = self.layers[0].used
        self.rows = min(step_rows, HOST_ROWS)

        count = len(self.layers)
        self.flags = host.take("i32", count * 2 * 32)
        self.inputs = host.take("fp32", self.rows * self.hidden)
        self.choices = host.take("i32", count * self.rows * self.used)
        self.shares = host.take("fp32", self.rows * self.used)
        self.results = host.take("fp32", self.rows * self.hidden)
        self.host_places = host.take("i32", count * self.experts)
        self.places = fixed.take("i32", count * self.experts)

        stacks = [stack for experts in self.layers for stack in experts.routed.matrices]
        for stack in stacks:
            weights.repack_table(stack.type)
        most = self.experts if step_rows > HOST_ROWS else min(MAX_ADMISSIONS, self.experts)
        sizes = [weights.stored_bytes(stack) for stack in stacks]
        self.buffer_bytes = max(min(max(STREAM_BYTES // size, 1), most) * size for size in sizes)
        self.buffers = [fixed.take("u8", self.buffer_bytes) for _ in range(STREAM_BUFFERS)]
        self.repacked = fixed.take("u8", self.buffer_bytes if step_rows > HOST_ROWS else 0)

        self.cache = Arena("cache")  # the pages come right after it
        self.zeros = fixed.take("u8", self.page_bytes if self.lent_pages else 0)
        self.pools = self._pools(cache_bytes, host)
        self.pool_of = {layer: pool for pool in self.pools for layer in pool.layers}
        if drafts:
            first = self.pools[0]
            self.pool_of[count - 1] = replace(first, layers=(count - 1,), places=first.places[:0])

    def _pools(self, cache_bytes: int, host: Arena) -> list[ExpertPool]:
        kinds: dict[object, list[int]] = {}
        for number, experts in enumerate(self.layers):
            if experts is self.drafts:
                continue
            kind = tuple((stack.type, stack.shape) for stack in experts.routed.matrices)
            kinds.setdefault(kind, []).append(number)
        pools = []
        for numbers in kinds.values():
            sizes = map(self.weights.stored_bytes, self.layers[numbers[0]].routed.matrices)
            *starts, end = accumulate(sizes, initial=0)
            stacks = tuple(Buffer(self.cache.name, start, "u8") for start in starts)
            incoming, none = host.take("i32", MAX_ADMISSIONS), np.empty(0, np.int32)
            pools.append(ExpertPool(tuple(numbers), none, cdiv(end, PLACE_BYTES), stacks, incoming))
        return self._placed(pools, cache_bytes)

    def _placed(self, pools: list[ExpertPool], cache_bytes: int) -> list[ExpertPool]:
        """Entries fill the cache's own arena, and then the pages from the last one down.

        The pools take turns, so that each keeps its share however many pages are taken back.
        """
        counts = [len(pool.layers) * self.experts for pool in pools]
        turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        owners = np.repeat(np.arange(len(pools)), counts)[np.argsort(turns, kind="stable")]
        lengths = np.array([pool.entry_length for pool in pools])[owners]
        ends = lengths.cumsum()
        is_own = ends <= cache_bytes // PLACE_BYTES
        own = int(lengths[is_own].sum())
        self.cache.take("u8", own * PLACE_BYTES)
        top = own + self.lent_pages * self.page_bytes // PLACE_BYTES
        places = np.where(is_own, ends - lengths, top - (ends - own)).astype(np.int32)
        seams = (own * PLACE_BYTES + np.array(self._seams(), np.int64)) // PLACE_BYTES
        is_whole = seams.searchsorted(places, "right") == seams.searchsorted(places + lengths)
        return [
            replace(pool, places=places[(owners == number) & (ends <= top) & is_whole])
            for number, pool in enumerate(pools)
        ]

    def _seams(self) -> range:
        """The offsets in the lent pages that no entry may lie across."""
        pages = max((1 << BLOCK_BITS) // max(self.page_bytes, 1), 1)
        return range(0, self.lent_pages * self.page_bytes, max(pages * self.page_bytes, 1))

    def boundaries(self, pages: Sequence[int]) -> list[int]:
        """Those of the cache and of the pages after it, given where each page starts."""
        own, starts = self.cache.peak, np.concatenate([pool.places for pool in self.pools])
        entries = [at for place in starts.tolist() if (at := place * PLACE_BYTES) < own]
        return [*entries, *(own + at for at in (self._seams() if self.lent_pages else pages))]

    def pages_under(self, pool: ExpertPool, entry: int) -> range:
        start = int(pool.places[entry]) * PLACE_BYTES - self.cache.peak
        if start < 0:
            return range(0)
        end = start + pool.entry_length * PLACE_BYTES
        return range(start // self.page_bytes, cdiv(end, self.page_bytes))

    def per_buffer(self, stack: Tensor) -> int:
        return self.buffer_bytes // self.weights.stored_bytes(stack)

    def flag(self, layer: int, answered: bool) -> Buffer:
        return self.flags.at((2 * layer + answered) * 32)
