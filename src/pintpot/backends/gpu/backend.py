"""`step.Backend` over the CPU's first layers and one stage for each card."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.cpu import FirstLayers
from pintpot.backends.cpu.host_experts import HostExperts
from pintpot.backends.gpu import sizes, tables
from pintpot.backends.gpu.batch import Journal, Shape
from pintpot.backends.gpu.blueprint import draw
from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.devices import Device, open_device
from pintpot.backends.gpu.memory import Memory
from pintpot.backends.gpu.profile import KernelTime, profile, read_bandwidth
from pintpot.backends.gpu.stage import Batch, Stage
from pintpot.backends.gpu.survey import LayerSurvey, matrices_of, survey
from pintpot.backends.gpu.tiling import Tiling
from pintpot.ops import DeltaNet, Floats, Model
from pintpot.placement import Placement, Usage
from pintpot.step import SHORT_SPAN, Capacity, Span, pages_for

Bytes = NDArray[np.uint8]
_JOURNAL_BYTES = 8


def measure(
    model: Model, capacity: Capacity, placement: Placement, threads: int
) -> tuple[Usage, ...]:
    """What `GpuBackend` would hold in RAM, then on each card, by the allocator's own arithmetic."""
    tilings = [Tiling.of(share.card) for share in placement.shares]
    blueprints = draw(model, capacity, placement, tilings)
    first = FirstLayers.measure(model, capacity, threads, blueprints[0].layers.start)
    scratch = first.scratch_bytes + sum(each.host_bytes for each in blueprints)
    for offload in filter(None, (each.resources.offload for each in blueprints)):
        blocks = [experts.routed for experts in offload.layers]
        scratch += HostExperts.scratch_bytes(blocks, offload.used, offload.rows, threads)
    weights = sum(data.nbytes for data in weights_in_ram(model, placement))
    ram = Usage(
        weights, capacity.pages * first.page_bytes, capacity.slots * first.slot_bytes, scratch
    )
    return ram, *(each.usage() for each in blueprints)


def weights_in_ram(model: Model, placement: Placement) -> list[Bytes]:
    embedding, layers = LayerSurvey(), survey(model)
    model.begin(embedding)
    first = len(layers) - sum(share.layers for share in placement.shares)
    tensors = [tensor for notes in (embedding, *layers[:first]) for tensor in notes.tensors]
    for notes in layers[first : placement.cpu_moe_layers]:
        tensors += matrices_of(notes.experts.routed) if notes.experts else ()
    return [tensor.data for tensor in tensors]


class GpuBackend:
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        placement: Placement,
        threads: int,
        device: str = "cuda",
        pin: bool = True,
        *,
        checked: bool = True,
        tiling: Tiling | None = None,
        devices: Sequence[Device] = (),
    ) -> None:
        """`pin` page-locks experts in RAM. If `checked`, new kernels are checked first."""
        self.capacity, self.vocab_size, self.device = capacity, model.vocab_size, device
        self._placement, self._model = placement, model
        coarse = device == "interpret"
        tilings = [tiling or Tiling.of(s.card, coarse) for s in placement.shares]
        blueprints = draw(model, capacity, placement, tilings)
        if checked and device == "cuda":
            from pintpot.backends.gpu.self_check import check_first_start

            for share, blueprint in zip(placement.shares, blueprints, strict=True):
                check_first_start(share.card, blueprint, threads)
        with ExitStack() as stack:
            host_layers = blueprints[0].layers.start
            self._first = stack.enter_context(
                closing(FirstLayers(model, capacity, threads, host_layers))
            )
            self._stages: list[Stage] = []
            for index, (share, blueprint) in enumerate(
                zip(placement.shares, blueprints, strict=True)
            ):
                opened = devices[index] if devices else open_device(device, share.card)
                stack.enter_context(closing(opened))
                self._stages.append(stack.enter_context(closing(Stage(blueprint, opened, threads))))
            self._offloading = [stage.experts for stage in self._stages if stage.experts]
            # All at once, since two cards' experts may share a page.
            arrays = [array for experts in self._offloading for array in experts.arrays]
            self._pinned = bool(arrays) and pin and self._stages[-1].device.pin(arrays)
            for experts in self._offloading:
                experts.fill()
            stack.callback(self._drain)
            self._closer = stack.pop_all()

        recurrent = [mixer for mixer in model.mixers if isinstance(mixer, DeltaNet)]
        self.recurrent = bool(recurrent)
        self._ring_length = sizes.ring_length(recurrent[0]) if recurrent else 1
        self._journals = [Journal()] * capacity.slots
        self.snapshot_grain = 0 if self._first.recurrent else tables.CHUNK
        self.state_format = "gpu-1" + (
            f"+{self._first.state_format}x{host_layers}" * (host_layers > 0)
        )
        self.page_bytes = self._first.page_bytes + sum(b.resources.page_bytes for b in blueprints)
        on_cards = sum(blueprint.resources.slot_bytes for blueprint in blueprints)
        self.slot_bytes = self._first.slot_bytes + on_cards + _JOURNAL_BYTES * self.recurrent

    @property
    def kernel_launches(self) -> int:
        return sum(stage.kernel_launches for stage in self._stages)

    def preload(self) -> None:
        self._first.preload()
        for experts in () if self._pinned else self._offloading:
            experts.cpu.preload()

    def step(self, spans: Sequence[Span]) -> Floats:
        return self._step(spans, Stage.run)

    def _step(self, spans: Sequence[Span], run: Callable[[Stage, Batch, Floats], Floats]) -> Floats:
        self._check(spans)
        x = self._first.step(spans)  # checks the rest
        journals = [self._journals[span.slot] if self.recurrent else Journal() for span in spans]
        shape = Shape.of(spans, self.capacity)
        batch = Batch(shape, spans, journals, len(x), sum(span.outputs for span in spans))
        for stage in self._stages:
            x = run(stage, batch, x)
        for span, journal in zip(spans, journals, strict=True) if self.recurrent else ():
            count = len(span.tokens)
            cursor = (journal.cursor if span.start else 0) + count
            self._journals[span.slot] = Journal(min(count, SHORT_SPAN), cursor % self._ring_length)
            for _, target in span.snapshots:
                self._journals[target] = Journal()
        return x

    def _check(self, spans: Sequence[Span]) -> None:
        if any(pages_for(span.start + len(span.tokens)) > self.capacity.pages for span in spans):
            raise ValueError("invalid step: a span has more pages than the pool")
        snapshots = [(span, *each) for span in spans for each in span.snapshots if self.recurrent]
        taken = {span.slot for span in spans}
        for span, count, target in snapshots:
            placed = 0 < count <= len(span.tokens) - SHORT_SPAN and count % tables.CHUNK == 0
            alone = sum(count == other for other, _ in span.snapshots) == 1
            if not (placed and alone) or target in taken or not 0 <= target < self.capacity.slots:
                raise ValueError(
                    "invalid step: a snapshot is off the grain, or has no slot of its own"
                )
            taken.add(target)

    def copy_page(self, source: int, target: int) -> None:
        self._first.copy_page(source, target)
        self._copy("pages", source, target)

    def copy_slot(self, source: int, target: int) -> None:
        if self.recurrent:
            self._require_slot(source, target)
            self._first.copy_slot(source, target)
            self._copy("slots", source, target)
            self._journals[target] = self._journals[source]

    def rewind(self, slot: int, tokens: int) -> None:
        if self.recurrent:
            self._require_slot(slot)
            held, cursor = self._journals[slot]
            if not 0 <= tokens <= held:
                raise ValueError(f"slot {slot} cannot be rewound by {tokens} tokens")
            self._first.rewind(slot, tokens)
            self._journals[slot] = Journal(held - tokens, (cursor - tokens) % self._ring_length)

    def export_page(self, page: int, out: Bytes) -> None:
        _require_size(out, self.page_bytes, written=True)
        self._first.export_page(page, out[: self._first.page_bytes])
        self._transfer("pages", page, out[self._first.page_bytes :], to_card=False)

    def import_page(self, page: int, data: Bytes) -> None:
        _require_size(data, self.page_bytes)
        self._first.import_page(page, data[: self._first.page_bytes])
        self._transfer("pages", page, data[self._first.page_bytes :], to_card=True)

    def export_slot(self, slot: int, out: Bytes) -> None:
        _require_size(out, self.slot_bytes, written=True)
        if self.recurrent:
            self._require_slot(slot)
            self._first.export_slot(slot, out[: self._first.slot_bytes])
            self._transfer("slots", slot, out[self._first.slot_bytes :], to_card=False)
            out[-_JOURNAL_BYTES:] = np.array(self._journals[slot], "<i4").view(np.uint8)

    def import_slot(self, slot: int, data: Bytes) -> None:
        _require_size(data, self.slot_bytes)
        if self.recurrent:
            self._require_slot(slot)
            journal = Journal(*np.frombuffer(data[-_JOURNAL_BYTES:].tobytes(), "<i4").tolist())
            if not (0 <= journal.tokens <= SHORT_SPAN and 0 <= journal.cursor < self._ring_length):
                raise ValueError("the slot's journal is damaged")
            self._first.import_slot(slot, data[: self._first.slot_bytes])
            self._transfer("slots", slot, data[self._first.slot_bytes :], to_card=True)
            self._journals[slot] = journal

    def _require_slot(self, *slots: int) -> None:
        if not all(0 <= slot < self.capacity.slots for slot in slots):
            raise ValueError("no such slot")

    def _parts(self, arena: str) -> Iterator[tuple[Memory, int]]:
        """Enters each card that has a part of every page or slot, and gives that part's size."""
        for stage in self._stages:
            has = stage.blueprint.resources
            if size := has.page_bytes if arena == "pages" else has.slot_bytes:
                stage.device.enter()
                yield stage.memory, size

    def _copy(self, arena: str, source: int, target: int) -> None:
        for memory, size in self._parts(arena) if source != target else ():
            to, start = (Buffer(arena, index * size, "u8") for index in (target, source))
            memory.run(Copy(to, start, size))

    def _transfer(self, arena: str, index: int, data: Bytes, to_card: bool) -> None:
        for memory, size in self._parts(arena):
            (memory.write if to_card else memory.read)(
                Buffer(arena, index * size, "u8"), data[:size]
            )
            data = data[size:]

    def describe(self) -> dict[str, Any]:
        caches = [cache for experts in self._offloading for cache in experts.caches]
        return {
            "cards": [share.card.name for share in self._placement.shares],
            "layers": [share.layers for share in self._placement.shares],
            "graphs": all(stage.use_graphs for stage in self._stages) and self.device == "cuda",
            "experts_pinned": self._pinned,
            "experts_cached": sum(cache.size for cache in caches),
            "expert_cache_hits": sum(cache.hits for cache in caches),
            "expert_cache_misses": sum(cache.misses for cache in caches),
        }

    def memory_used(self) -> tuple[int, ...]:
        return tuple(stage.device.memory_used() for stage in self._stages)

    def read_bandwidth(self) -> float:
        """Bytes a second that the last card reads from its memory: the ceiling on decode."""
        return read_bandwidth(self._stages[-1])

    def profile(self, spans: Sequence[Span]) -> list[KernelTime]:
        """Take a step with no overlap between kernels, and time each kind."""
        times: list[KernelTime] = []
        self._step(spans, lambda stage, batch, x: profile(stage, batch, x, times))
        return times

    def _drain(self) -> None:
        """No card may still be copying when the first to close unpins the experts."""
        for stage in self._stages:
            with suppress(RuntimeError):  # after a kernel's fault, every call fails
                stage.device.enter()
                stage.device.wait("copy")

    def close(self) -> None:
        self._offloading = []
        self._closer.close()
        self._stages = []


def _require_size(data: Bytes, size: int, written: bool = False) -> None:
    usable = (
        data.dtype == np.uint8 and data.flags.c_contiguous and (data.flags.writeable or not written)
    )
    if not usable or data.shape != (size,):
        raise ValueError(f"saved state must be {size} contiguous bytes")
