"""`step.Backend` over the CPU's first layers and one stage for each GPU."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends import drafting
from pintpot.backends.cpu import CpuStage
from pintpot.backends.gpu.device import GRAPHS
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import Journal, StepShape
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage import Batch, Stage
from pintpot.backends.gpu.executor.stage_plan import StagePlan
from pintpot.backends.gpu.executor.state import GpuState
from pintpot.core.ops import Floats, Model
from pintpot.core.step import SHORT_SPAN, Capacity, Span, pages_for
from pintpot.errors import DeviceError

_Run = Callable[[Stage, Batch, Floats], Floats]


class GpuBackend(GpuState, drafting.DraftingBackend):
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        plans: Sequence[StagePlan],
        platform: Platform,
        threads: int,
        pin: bool = True,
    ) -> None:
        """`pin` page-locks the experts in RAM."""
        self.vocab_size, self.platform = model.vocab_size, platform
        self._shares = [(plan.gpu.name, len(plan.layers)) for plan in plans]
        self.rare_tokens = model.mtp.rare if model.mtp else None
        with platform.explaining_failure(), ExitStack() as stack:
            first = CpuStage(model, capacity, threads, plans[0].layers.start)
            stack.callback(first.close)
            stages: list[Stage] = []
            for plan in plans:
                device = stack.enter_context(closing(platform.open(plan.gpu)))
                stages.append(stack.enter_context(closing(Stage(plan, device, threads))))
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
        return self.run_stages(spans, Stage.run)

    def step_greedy(self, spans: Sequence[Span], limit: int) -> NDArray[np.int32]:
        return self.run_stages(spans, Stage.run, min(limit, self.vocab_size)).view(np.int32)

    def run_stages(self, spans: Sequence[Span], run: _Run, greedy_limit: int = 0) -> Floats:
        """A step, in which `run` takes the hidden states through each GPU's stage."""
        self._check(spans)
        x = self._first.step(spans)  # checks the rest
        journals = [self._journal_of(span) for span in spans]
        shape = StepShape.of(spans, self.capacity)._replace(greedy_limit=greedy_limit)
        outputs = sum(span.outputs for span in spans)
        batch = Batch(shape, spans, journals, len(x), outputs, self._first.embedded(len(x)))
        for stage in self._stages:
            x = run(stage, batch, x)
        for span in spans:
            self._advance(span)
        return x

    def mtp_forward(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, Floats]:
        self._check(spans)
        self._first.embed(spans)  # checks the rest
        rows = len(spans)
        shape, embedded = StepShape.of_draft(rows, full_vocab), self._first.embedded(rows)
        batch = Batch(shape, spans, [Journal()] * rows, rows, rows, embedded)
        return self._stages[-1].run_mtp(batch, previous)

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
                    "invalid step: a snapshot is misaligned, or has no slot of its own"
                )
            taken.add(target)

    def describe(self) -> dict[str, Any]:
        caches = [cache for experts in self._offloading for cache in experts.caches]
        return {
            "cards": [name for name, _ in self._shares],
            "layers": [layers for _, layers in self._shares],
            "graphs": all(GRAPHS in stage.device.features for stage in self._stages),
            "experts_pinned": self._pinned,
            "experts_cached": sum(cache.size for cache in caches),
            "expert_cache_hits": sum(cache.hits for cache in caches),
            "expert_cache_misses": sum(cache.misses for cache in caches),
        }

    def memory_used(self) -> tuple[int, ...]:
        return tuple(stage.device.memory_used() for stage in self._stages)

    def read_bandwidth(self) -> float:
        """Bytes a second that the last GPU reads from its memory: the ceiling on decode."""
        stage = self._stages[-1]
        size = min(stage.plan.arena_bytes()["weights"], 4 << 30)
        launch = stage.plan.kernel_set.read_weights(size)
        stage.device.make_current()
        stage.device.load({launch.kernel})
        return launch.weight_bytes / stage.device.time([stage.memory.bind(launch)])

    def _drain(self) -> None:
        """No GPU may still be copying when the first to close unpins the experts."""
        for stage in self._stages:
            with suppress(DeviceError):
                stage.device.make_current()
                stage.device.synchronize("copy")

    def close(self) -> None:
        self._offloading = []
        self._closer.close()
        self._stages = []
