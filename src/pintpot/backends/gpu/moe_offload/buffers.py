"""The memory that one GPU needs for experts that live in RAM.

A step of up to HOST_ROWS rows sends its routing to the CPU, which computes the experts that the
GPU's cache lacks. A longer step streams every expert to the GPU instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pintpot.backends.gpu.commands import Arena, Buffer
from pintpot.backends.gpu.weights import WeightStore
from pintpot.core.ops import Experts
from pintpot.core.tensor import Tensor

HOST_ROWS = 256
STREAM_BYTES = 64 << 20
STREAM_BUFFERS = 3
"""One is read while the others fill, so the bus stays busy during the mixers too."""

MAX_ADMISSIONS = 32
"""Experts that can be copied into one pool at once."""


@dataclass(frozen=True)
class ExpertPool:
    """Room for some experts of the layers whose experts have one type and size."""

    layers: tuple[int, ...]  # among those in RAM
    size: int
    stacks: tuple[Buffer, ...]  # gates, ups, downs
    place_bytes: tuple[int, ...]  # a matrix starts at its stack, plus its place times this
    incoming: Buffer  # on the host: the places of the experts being copied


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

        self.cache = Arena("cache")
        whole = self.experts * sum(sizes[: 3 * len(layers)])
        self.pools = self._pools(min(cache_bytes / whole, 1), host)
        self.pool_of = {layer: pool for pool in self.pools for layer in pool.layers}
        if drafts:
            self.pool_of[count - 1] = replace(self.pools[0], layers=(count - 1,), size=0)

    def _pools(self, share: float, host: Arena) -> list[ExpertPool]:
        kinds: dict[object, list[int]] = {}
        for number, experts in enumerate(self.layers):
            if experts is self.drafts:
                continue
            kind = tuple((stack.type, stack.shape) for stack in experts.routed.matrices)
            kinds.setdefault(kind, []).append(number)
        pools = []
        for numbers in kinds.values():
            size = int(share * len(numbers) * self.experts)
            stacks = self.layers[numbers[0]].routed.matrices
            room = tuple(self.cache.take("u8", size * self.weights.stored_bytes(s)) for s in stacks)
            strides = tuple(map(self.weights.stored_bytes, stacks))
            incoming = host.take("i32", MAX_ADMISSIONS)
            pools.append(ExpertPool(tuple(numbers), size, room, strides, incoming))
        return pools

    def per_buffer(self, stack: Tensor) -> int:
        return self.buffer_bytes // self.weights.stored_bytes(stack)

    def flag(self, layer: int, answered: bool) -> Buffer:
        return self.flags.at((2 * layer + answered) * 32)
