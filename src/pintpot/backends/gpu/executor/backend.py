"""`step.Backend` over the CPU's first layers and one stage for each GPU."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from pintpot.backends import drafting
from pintpot.backends.cpu import FirstLayers
from pintpot.backends.gpu.cuda import Device, open_device
from pintpot.backends.gpu.cuda.driver import explaining_failure
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import Journal, StepShape
from pintpot.backends.gpu.executor.memory_plan import draw
from pintpot.backends.gpu.executor.profile import KernelTime, profile, read_bandwidth
from pintpot.backends.gpu.executor.sequences import Sequences
from pintpot.backends.gpu.executor.stage import Batch, Stage
from pintpot.core.ops import Floats, Model
from pintpot.core.placement import Placement
from pintpot.core.step import SHORT_SPAN, Capacity, Draft, Span, pages_for


class GpuBackend(Sequences):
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
        self.vocab_size, self.device, self._placement = model.vocab_size, device, placement
        self.rare_tokens = model.mtp.rare if model.mtp else None
        coarse = device == "interpret"
        tilings = [tiling or Tiling.of(s.gpu, coarse) for s in placement.shares]
        blueprints = draw(model, capacity, placement, tilings)
        if checked and device == "cuda":
            from pintpot.backends.gpu.selfcheck.run import check_first_start

            for share, blueprint in zip(placement.shares, blueprints, strict=True):
                check_first_start(share.gpu, blueprint, threads)
        with explaining_failure(), ExitStack() as stack:
            first = FirstLayers(model, capacity, threads, blueprints[0].layers.start)
            stack.callback(first.close)
            stages: list[Stage] = []
            for share, blueprint in zip(placement.shares, blueprints, strict=True):
                opened = devices[len(stages)] if devices else open_device(device, share.gpu)
                stack.callback(opened.close)
                stages.append(stack.enter_context(closing(Stage(blueprint, opened, threads))))
            super().__init__(model, capacity, first, stages)
            self._offloading = [stage.experts for stage in self._stages if stage.experts]
            # All at once, since two GPUs' experts may share a page.
            arrays = [array for experts in self._offloading for array in experts.arrays]
            self._pinned = bool(arrays) and pin and self._stages[-1].device.pin(arrays)
            for experts in self._offloading:
                experts.fill()
            stack.callback(self._drain)
            self._closer = stack.pop_all()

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
        journals = [self._journal_of(span) for span in spans]
        shape = StepShape.of(spans, self.capacity)
        outputs = sum(span.outputs for span in spans)
        batch = Batch(shape, spans, journals, len(x), outputs, self._first.embedded(len(x)))
        for stage in self._stages:
            x = run(stage, batch, x)
        for span in spans:
            self._advance(span)
        return x

    def draft(
        self, spans: Sequence[Span], counts: Sequence[int], floor: float = 0, wide: bool = False
    ) -> list[Draft]:
        return drafting.draft(self, spans, counts, floor, wide)

    def guess(self, spans: Sequence[Span], previous: Floats, wide: bool) -> tuple[Floats, Floats]:
        self._check(spans)
        self._first.embed(spans)  # checks the rest
        rows = len(spans)
        shape, embedded = StepShape.of_draft(rows, wide), self._first.embedded(rows)
        batch = Batch(shape, spans, [Journal()] * rows, rows, rows, embedded)
        return self._stages[-1].guess(batch, previous)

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

    def describe(self) -> dict[str, Any]:
        caches = [cache for experts in self._offloading for cache in experts.caches]
        return {
            "cards": [share.gpu.name for share in self._placement.shares],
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
        """Bytes a second that the last GPU reads from its memory: the ceiling on decode."""
        return read_bandwidth(self._stages[-1])

    def profile(self, spans: Sequence[Span]) -> list[KernelTime]:
        """Take a step with no overlap between kernels, and time each kind."""
        times: list[KernelTime] = []
        self._step(spans, lambda stage, batch, x: profile(stage, batch, x, times))
        return times

    def _drain(self) -> None:
        """No GPU may still be copying when the first to close unpins the experts."""
        for stage in self._stages:
            with suppress(RuntimeError):  # after a kernel's fault, every call fails
                stage.device.enter()
                stage.device.wait("copy")

    def close(self) -> None:
        self._offloading = []
        self._closer.close()
        self._stages = []
