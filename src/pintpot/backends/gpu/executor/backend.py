"""`step.Backend` and `SamplingBackend` over the CPU's first layers and one stage for each GPU."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from pintpot.backends import drafting
from pintpot.backends.cpu import CpuStage
from pintpot.backends.gpu.device import GRAPHS
from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.executor.batch import Journal, StepShape
from pintpot.backends.gpu.executor.mtp import MtpPass
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.sampling_pass import FIRST_TURN, FOLLOWING_TURNS
from pintpot.backends.gpu.executor.stage import Batch, Stage
from pintpot.backends.gpu.executor.stage_plan import StagePlan
from pintpot.backends.gpu.executor.state import GpuState
from pintpot.core.candidates import QueuedStep, Selection
from pintpot.core.ops import Floats, Model
from pintpot.core.step import SHORT_SPAN, Capacity, Span, pages_for
from pintpot.errors import DeviceError, GpuFullError

log = logging.getLogger(__name__)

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
        self.samples = plans[-1].sampling is not None
        self._following_rows: int | None = None  # until overlap is asked for
        self._last: Batch | None = None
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

    def enable_overlap(self) -> int:
        stage = self._stages[-1]
        if stage.plan.sampling and self._following_rows is None:
            self._following_rows = 0
            try:
                stage.load_embeddings()
                self._following_rows = stage.plan.sampling.following_rows
            except GpuFullError:
                log.warning("The embeddings cannot be page-locked, so decoding will be slower.")
        return self._following_rows or 0

    def queue(
        self, spans: Sequence[Span], selections: Sequence[Selection | None], follows: bool = False
    ) -> QueuedStep:
        turn = self._turn_after_last(spans) if follows else FIRST_TURN
        batch, x = self._begin(spans)
        *before, last = self._stages
        for stage in before:
            x = stage.run(batch, x)
        if batch.outputs:
            batch = batch._replace(shape=batch.shape._replace(sampling=turn))
            wait = last.sample(batch, x, selections)
        else:
            last.run(batch, x)
            wait = list
        self._end(batch)
        return wait

    def _turn_after_last(self, spans: Sequence[Span]) -> int:
        last = self._last
        if not (
            last
            and last.shape.sampling
            and len(spans) <= (self._following_rows or 0)
            and [span.slot for span in spans] == [span.slot for span in last.spans]
            and all(len(span.tokens) == span.outputs == 1 for span in (*spans, *last.spans))
        ):
            raise ValueError("invalid step: it cannot follow the last one")
        return FOLLOWING_TURNS[last.shape.sampling == FOLLOWING_TURNS[0]]

    def run_stages(self, spans: Sequence[Span], run: _Run) -> Floats:
        """A step, in which `run` takes the hidden states through each GPU's stage."""
        batch, x = self._begin(spans)
        for stage in self._stages:
            x = run(stage, batch, x)
        self._end(batch)
        return x

    def _begin(self, spans: Sequence[Span]) -> tuple[Batch, Floats]:
        self._check(spans)
        x = self._first.step(spans)  # checks the rest
        journals = [self._journal_of(span) for span in spans]
        shape, outputs = StepShape.of(spans, self.capacity), sum(span.outputs for span in spans)
        self._last = None
        return Batch(shape, spans, journals, len(x), outputs, self._first.embedded(len(x))), x

    def _end(self, batch: Batch) -> None:
        self._last = batch
        for span in batch.spans:
            self._advance(span)

    def mtp_forward(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, Floats]:
        shape, memory = StepShape.of_draft(len(spans), full_vocab), self._stages[-1].memory
        mtp = self._run_mtp(shape, spans, previous)
        return mtp.states(memory, shape), mtp.logits(memory, shape)

    def mtp_predict(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, list[tuple[int, float]]]:
        if not self.samples:
            return super().mtp_predict(spans, previous, full_vocab)
        shape = StepShape.of_draft(len(spans), full_vocab)._replace(sampling=FIRST_TURN)
        mtp, memory = self._run_mtp(shape, spans, previous), self._stages[-1].memory
        return mtp.states(memory, shape), mtp.likeliest(memory, shape)

    def _run_mtp(self, shape: StepShape, spans: Sequence[Span], previous: Floats) -> MtpPass:
        self._check(spans)
        self._first.embed(spans)  # checks the rest
        stage, rows = self._stages[-1], len(spans)
        batch = Batch(shape, spans, [Journal()] * rows, rows, rows, self._first.embedded(rows))
        stage.run_mtp(batch, previous)
        assert stage.plan.mtp
        return stage.plan.mtp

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
            "overlaps_steps": bool(self._following_rows),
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
        """No GPU may still be in a step, or copying when the first to close unpins the experts."""
        for stage in self._stages:
            with suppress(DeviceError):
                stage.device.make_current()
                stage.device.synchronize("compute")
                stage.device.synchronize("copy")

    def close(self) -> None:
        self._offloading = []
        self._closer.close()
        self._stages = []
