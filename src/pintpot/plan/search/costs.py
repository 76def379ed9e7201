"""What a layout takes of each memory.

The back ends' own allocation code gives every figure. It is too slow to ask about thousands of
layouts, so a search asks it for the size of a page, a slot and a step, and multiplies. The layout
that wins is then measured whole.
"""

import functools
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

from pintpot.core.placement import DRIVER_BYTES, ON_CPU, Gpu, Placement, Share, Usage
from pintpot.core.step import Capacity, pages_for
from pintpot.core.tensor import size_of
from pintpot.core.units import MIB
from pintpot.plan.inventory import Inventory
from pintpot.plan.search.kv_pairs import EXACT
from pintpot.plan.search.layout import Layout
from pintpot.plan.vision_memory import VisionMemory, VisionPeak

Measure = Callable[[Capacity, Placement], tuple[Usage, ...]]
"""A back end's use of RAM, and then of each share's GPU."""

Parts = dict[str, int]
"""Bytes of one memory, by what they hold."""

# The process around the back end, as measured for `pintpot serve`; see docs/reference/planning.md.
PROCESS_BYTES = 93 * MIB  # Python, and the libraries of the server
BYTES_PER_VOCABULARY_ENTRY = 470  # the tokenizer
GRAMMAR_BYTES_PER_ENTRY = 400  # the tables that hold tool calls to their schemas
BYTES_PER_CONTEXT_TOKEN = 150  # a full request: its JSON, its text and its ids
GPU_PROCESS_BYTES = 600 * MIB  # Triton and the CUDA driver, in RAM: an estimate
DISK_WRITE_SLOTS = 3


class ModelProfile(NamedTuple):
    """A model as the planner sees it."""

    inventory: Inventory
    measure: Measure
    encoder: VisionPeak | None = None
    outputs: int = 0  # rows of logits that a step needs, if more than decoding does
    with_mtp: "ModelProfile | None" = None  # the same model with its MTP layer
    warnings: tuple[str, ...] = ()


class CacheBytes(NamedTuple):
    """Bytes for each layer that has such a thing."""

    page: int
    slot: int


class MemoryCosts:
    def __init__(self, profile: ModelProfile, gpus: tuple[Gpu, ...], saves: bool) -> None:
        """`saves`: whether prompts are kept on disk."""
        self._saves = saves
        self.profile, self.inventory, self.gpus = profile, profile.inventory, gpus
        layers = self.inventory.layers
        self.depth = len(layers)
        self._driver = DRIVER_BYTES if gpus else 0
        draft = self.inventory.draft  # counted with the last layer
        self._dense = _prefix_sums((size_of(layer.dense) for layer in layers), size_of(draft.dense))
        self._routed = _prefix_sums(
            (size_of(layer.routed) for layer in layers), size_of(draft.routed)
        )
        in_slot = [bool(layer.mixer and layer.mixer.in_slot) for layer in layers]
        self._paged = _prefix_sums((not each for each in in_slot), draft.mixer is not None)
        self._recurrent = _prefix_sums(in_slot)
        self._embedding = size_of(self.inventory.embedding.dense)
        self._head = size_of(self.inventory.head.dense)
        self._tied = self.inventory.head.dense == self.inventory.embedding.dense
        self._measure = functools.cache(profile.measure)
        self.units = functools.cache(self._units)
        self._overheads = functools.cache(self._measure_overheads)

    def measure(self, layout: Layout) -> list[Parts]:
        """Exactly: RAM, then each of the machine's GPUs."""
        host, *shares = self._measure(layout.capacity, layout.placement(self.gpus))
        memories = [_parts(host) | self._host_overhead(layout, bool(layout.gpu_layers))]
        memories += [{} for _ in self.gpus]
        for (position, _, end), usage in zip(layout.layer_ranges(self.depth), shares, strict=True):
            memories[1 + position] = _parts(usage) | self._gpu_overhead(layout, end)
        self._separate_mtp(layout, memories)
        return memories

    def encoder(self, layout: Layout) -> VisionMemory:
        if self.profile.encoder is None:
            return VisionMemory(0)
        return self.profile.encoder(self._best_gpu() if layout.encoder_on_gpu else None)

    def on_gpu(self, layout: Layout, first: int) -> Callable[[int, int], int]:
        """About what layers [start, end) take on a GPU, if the GPUs begin at layer `first`."""
        step = self._step(layout, first)[1]
        last, other = (
            step + sum(self._gpu_overhead(layout, end).values()) for end in (self.depth, 0)
        )
        cache = self._cache(layout, on_gpu=True)

        def run(start: int, end: int) -> int:
            fixed = last + self._head if end == self.depth else other
            routed = self.routed(max(start, layout.cpu_moe), end)
            return fixed + self._dense[end] - self._dense[start] + routed + cache(start, end)

        return run

    def in_ram(self, layout: Layout, first: int) -> tuple[int, int]:
        """About what RAM holds: weights, and all else. On the CPU `first` is the depth."""
        on_gpus = first < self.depth
        rest = self._step(layout, first)[0] + sum(self._host_overhead(layout, on_gpus).values())
        rest += self._cache(layout, on_gpus)(0, first)
        return self._ram_weights(first, layout.cpu_moe), rest

    def routed(self, start: int, end: int) -> int:
        return max(0, self._routed[end] - self._routed[start])

    def cache_bytes(self, layout: Layout, start: int, end: int) -> CacheBytes:
        """One page and one slot, over these layers."""
        page, slot = self.units(layout.codecs, bool(layout.gpu_layers))
        paged, recurrent = (sums[end] - sums[start] for sums in (self._paged, self._recurrent))
        return CacheBytes(page * paged, slot * recurrent)

    def expert_cache_bytes(self, layout: Layout, span: tuple[int, int, int], tokens: float) -> int:
        """On the GPU of one of `layer_ranges`, with so many tokens in the context."""
        position, start, end = span
        own = layout.expert_caches[position] if layout.expert_caches else 0
        free = layout.capacity.pages - pages_for(int(tokens)) if layout.lends_pages else 0
        lent = free * self.cache_bytes(layout, start, end).page
        return min(own + lent, self.routed(start, min(end, layout.cpu_moe)))

    def cached_share(self, layout: Layout, tokens: int) -> float:
        """Of the experts that the GPUs' layers have in RAM."""
        spans = list(layout.layer_ranges(self.depth))
        cached = sum(self.expert_cache_bytes(layout, span, tokens) for span in spans)
        return cached / self.routed(spans[0][1], layout.cpu_moe)

    @functools.cached_property
    def disk_write_buffer(self) -> int:
        """Bytes of the prefix cache on their way to the disk, whatever --cache-ram is."""
        if not self._saves:
            return 0
        slot = self.units(EXACT, bool(self.gpus)).slot * self._recurrent[-1]
        return DISK_WRITE_SLOTS * slot

    def _ram_weights(self, first: int, cpu_moe: int) -> int:
        head = self._head if first == self.depth and not self._tied else 0
        return self._embedding + head + self._dense[first] + self._routed[max(first, cpu_moe)]

    def _cache(self, layout: Layout, on_gpu: bool) -> Callable[[int, int], int]:
        page, slot = self.units(layout.codecs, on_gpu)
        capacity, paged, recurrent = layout.capacity, self._paged, self._recurrent
        return lambda start, end: (
            (paged[end] - paged[start]) * page * capacity.pages
            + (recurrent[end] - recurrent[start]) * slot * capacity.slots
        )

    def _host_overhead(self, layout: Layout, on_gpus: bool) -> Parts:
        entry = BYTES_PER_VOCABULARY_ENTRY + GRAMMAR_BYTES_PER_ENTRY * self.inventory.calls_tools
        process = PROCESS_BYTES + entry * self.inventory.vocabulary
        process += BYTES_PER_CONTEXT_TOKEN * layout.ctx_size + GPU_PROCESS_BYTES * on_gpus
        encoder = self.encoder(layout)
        return {
            "vision": encoder.ram + encoder.ram_per_request * layout.parallel,
            "process": process,
        }

    def _gpu_overhead(self, layout: Layout, end: int) -> Parts:
        """The last GPU also holds the vision encoder."""
        return {"vision": self.encoder(layout).vram * (end == self.depth), "driver": self._driver}

    def _separate_mtp(self, layout: Layout, memories: list[Parts]) -> None:
        """Move the MTP layer's weights, keys and values to a part of their own."""
        draft = self.inventory.draft
        if draft.mixer is None:
            return
        home = memories[max((1 + at for at, *_ in layout.layer_ranges(self.depth)), default=0)]
        pages = self.units(layout.codecs, bool(layout.gpu_layers)).page * layout.capacity.pages
        for parts, name, size in (
            (home, "kv", pages),
            (home, "weights", size_of(draft.dense)),
            (
                memories[0] if layout.cpu_moe >= self.depth else home,
                "weights",
                size_of(draft.routed),
            ),
        ):
            moved = min(size, parts[name])
            parts[name] -= moved
            parts["draft"] = parts.get("draft", 0) + moved

    def _units(self, codecs: tuple[str, str], on_gpu: bool) -> CacheBytes:
        capacity = Layout(self.inventory.context_length, codecs, 1, 1).capacity
        usage = self._measure(capacity, self._one_gpu(0, 0) if on_gpu else ON_CPU)[-1]
        return CacheBytes(
            -(-usage.pages // (capacity.pages * max(self._paged[-1], 1))),
            -(-usage.slots // (capacity.slots * max(self._recurrent[-1], 1))),
        )

    def _step(self, layout: Layout, first: int) -> tuple[int, int]:
        """Scratch space in RAM and on a GPU. Of the placement, only its kind matters."""
        if first == self.depth:
            return self._overheads(layout.ubatch_size, layout.parallel, first, 0)
        cpu_moe = self.depth if layout.cpu_moe > first else 0
        return self._overheads(
            layout.ubatch_size, layout.parallel, first and self.depth // 2, cpu_moe
        )

    def _measure_overheads(
        self, ubatch_size: int, parallel: int, first: int, cpu_moe: int
    ) -> tuple[int, int]:
        """Scratch space, and whatever the weights take beyond their matrices' stored bytes."""
        layout = Layout(self.inventory.context_length, EXACT, ubatch_size, parallel)
        layout = layout._replace(outputs=self.profile.outputs)
        placement = self._one_gpu(first, cpu_moe) if first < self.depth else ON_CPU
        host, *gpu = self._measure(layout.capacity, placement)
        in_ram = host.scratch + host.weights - self._ram_weights(first, cpu_moe)
        stored = self._head + self._dense[-1] - self._dense[first]
        stored += self.routed(max(first, cpu_moe), self.depth)
        return in_ram, sum(usage.scratch + usage.weights - stored for usage in gpu)

    def _one_gpu(self, first: int, cpu_moe: int) -> Placement:
        return Placement((Share(self._best_gpu(), self.depth - first),), cpu_moe)

    def _best_gpu(self) -> Gpu:
        return max(self.gpus, key=lambda gpu: (gpu.free_bytes > 0, gpu.multiprocessors))


def _parts(usage: Usage) -> Parts:
    return {
        "weights": usage.weights,
        "kv": usage.pages,
        "state": usage.slots,
        "scratch": usage.scratch,
        "expert_cache": usage.expert_cache,
    }


def _prefix_sums(values: Iterable[int], with_last: int = 0) -> list[int]:
    sums = list(accumulate(values, initial=0))
    sums[-1] += with_last
    return sums
