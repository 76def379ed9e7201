"""One turn of the engine's loop: admit, run a step, and hand out its tokens."""

import logging
import math
from collections.abc import Callable

from pintpot.engine.cache.tiers import Tiers
from pintpot.engine.cuts import Cutter
from pintpot.engine.job import Job
from pintpot.engine.memory import Memory
from pintpot.engine.pace import Pace
from pintpot.engine.pictures import PictureError
from pintpot.engine.request import Reason
from pintpot.engine.sampling import Logits
from pintpot.engine.scheduler import Scheduler, SequenceError
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Totals
from pintpot.errors import ModelError, PintpotError, RequestError
from pintpot.step import Backend

log = logging.getLogger(__name__)

STEP_SECONDS = 15.0
STEP_SECONDS_WITH_DISK = 8.0  # SIGTERM has to wait for a step before it can save anything


class Stepper:
    def __init__(
        self,
        backend: Backend,
        tiers: Tiers,
        parallel: int,
        ubatch_size: int,
        clock: Callable[[], float],
    ) -> None:
        self._backend = backend
        self._clock = clock
        spare_slots = backend.capacity.slots - parallel
        step_seconds = STEP_SECONDS_WITH_DISK if tiers.disk.folder else STEP_SECONDS
        # A back end that snapshots inside a span does so because cutting one is dear.
        pace = Pace(ubatch_size, math.inf if backend.snapshot_grain else step_seconds)
        cutter = Cutter(pace, backend.recurrent, backend.snapshot_grain, spare_slots)
        self.totals = Totals()
        self.scheduler = Scheduler(Memory(backend, tiers), cutter, parallel, self.totals)
        self.jobs: dict[Sequence, Job] = {}

    def add(self, job: Job) -> None:
        job.totals = self.totals
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def step(self) -> None:
        for job in [job for job in self.jobs.values() if job.cancelled]:
            self._finish(job, "cancelled")
        try:
            self._admit()
            self._run_batch()
        except Exception as error:
            self._recover(error)

    def fail_all(self, message: str) -> None:
        """What they have read stays in the cache."""
        for job in list(self.jobs.values()):
            self._finish(job, "error", message)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, SequenceError) and isinstance(error.cause, PictureError):
            job = self.jobs[error.sequence]
            job.bad_request = isinstance(error.cause.__cause__, RequestError)
            self._finish(job, "error", str(error))
            return
        log.error("a step failed", exc_info=error)
        running = list(self.scheduler.running)
        for sequence in [error.sequence] if isinstance(error, SequenceError) else running:
            self._finish(self.jobs[sequence], "error", f"A step failed: {error}", keep=False)

    def _admit(self) -> None:
        while ready := self.scheduler.admit():
            sequence, logits = ready
            self._deliver(self.jobs[sequence], logits)

    def _run_batch(self) -> None:
        if not (batch := self.scheduler.schedule()):
            return
        began = self._clock()
        rows = iter(self._backend.step(list(batch.values())))
        self.scheduler.advance(batch, self._clock() - began)
        self.totals.steps += 1
        for sequence, span in batch.items():
            self._deliver(self.jobs[sequence], next(rows) if span.outputs else None)
        # A snapshot can take milliseconds, so every token goes out first.
        for sequence in batch:
            if sequence.read:
                self.scheduler.record(sequence)

    def _deliver(self, job: Job, logits: Logits | None) -> None:
        sequence = job.sequence
        if logits is not None:
            first = sequence.length == sequence.prompt_length
            ending = logits.copy() if first and self._backend.recurrent else None
            try:
                job.sample(logits)
            except Exception as error:
                if not isinstance(error, PintpotError):
                    log.exception("a request's guide failed")
                job.bad_request = isinstance(error, RequestError)
                self._finish(job, "error", str(error), keep=not isinstance(error, ModelError))
                return
            if ending is not None:
                self.scheduler.endings.put(sequence.tokens[:-1], ending)
        if reason := job.outcome():
            self._finish(job, reason)
        elif job.fills_context:
            self.scheduler.remove(sequence)
            job.shift()
            self.scheduler.add(sequence, first=True)

    def _finish(
        self, job: Job, reason: Reason, error: str | None = None, keep: bool = True
    ) -> None:
        job.note_progress()
        self.scheduler.remove(job.sequence, keep)
        del self.jobs[job.sequence]
        job.finish(reason, error)
