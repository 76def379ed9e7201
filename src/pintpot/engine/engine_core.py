"""One iteration of the engine's loop: admit requests, run a step, and deliver its tokens."""

import logging
from typing import Any

from pintpot.core.config import EngineConfig
from pintpot.core.step import Backend
from pintpot.engine.chunking import Chunker
from pintpot.engine.images import ImageError
from pintpot.engine.job import Job
from pintpot.engine.kv_manager import KvManager
from pintpot.engine.prefix_cache.tiers import TieredCache
from pintpot.engine.request import DraftCounts, Reason
from pintpot.engine.scheduler import Scheduler, SequenceError
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.speculator import PROPOSERS, Speculator
from pintpot.engine.stats import Clock, Totals
from pintpot.engine.step_queue import StepQueue
from pintpot.errors import DeviceError, ModelError, PintpotError, RequestError, WeightsChangedError
from pintpot.formats.mapped_file import FileWatcher

log = logging.getLogger(__name__)

STEP_SECONDS = 15.0  # how long a prefill chunk should take at most
STEP_SECONDS_WITH_DISK = 8.0  # SIGTERM has to wait for a step before it can save anything


class EngineCore:
    def __init__(
        self,
        backend: Backend,
        tiers: TieredCache,
        config: EngineConfig,
        clock: Clock,
        watch: FileWatcher,
    ) -> None:
        self._backend = backend
        self._watch = watch
        self._clock = clock
        self.totals = Totals(drafts={each.name: DraftCounts() for each in PROPOSERS})
        self._kv = KvManager(backend, tiers)
        seconds = STEP_SECONDS_WITH_DISK if tiers.disk.folder else STEP_SECONDS
        chunker = Chunker(backend, config, seconds)
        self.scheduler = Scheduler(self._kv, chunker, config.parallel, self.totals, clock)
        self._speculator = Speculator(backend, config.speculation, self._kv.reserve_drafts, clock)
        self.jobs: dict[Sequence, Job] = {}
        self._steps = StepQueue(backend, self.jobs, self._kv.reserve_drafts)

    def add(self, job: Job) -> None:
        job.totals = self.totals
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)
        self._speculator.add(job.sequence)

    def step(self) -> None:
        for job in [job for job in self.jobs.values() if job.cancelled]:
            self._finish(job, "cancelled")
        try:
            self.scheduler.admit()
            self._run_batch()
        except WeightsChangedError:
            raise
        except Exception as error:
            DeviceError.raise_if_behind(error)
            self._recover(error)

    def fail_all(self, message: str, keep: bool = True) -> None:
        """With `keep`, all that they have computed stays in the cache."""
        for job in list(self.jobs.values()):
            self._finish(job, "error", message, keep)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, SequenceError) and isinstance(cause := error.__cause__, ImageError):
            job = self.jobs[error.sequence]
            job.bad_request = isinstance(cause.__cause__, RequestError)
            self._finish(job, "error", str(error))
            return
        log.error("a step failed", exc_info=error)
        # Not only the running: one that failed between the two queues would never end.
        started = [each for each in self.jobs if each not in self.scheduler.waiting]
        for sequence in [error.sequence] if isinstance(error, SequenceError) else started:
            self._finish(self.jobs[sequence], "error", f"A step failed: {error}", keep=False)

    def _run_batch(self) -> None:
        step = self._steps.pop()
        if not (batch := step.batch if step else self.scheduler.schedule()):
            return
        drafts = self._speculator.propose(batch, queued=bool(step))
        for sequence, tokens in drafts.items():
            batch[sequence] = sequence.with_drafts(batch[sequence], tokens)
        if self._backend.uses_top_k:
            batch = {s: self.jobs[s].with_top_k(x, drafts.get(s, [])) for s, x in batch.items()}
        began = self._clock()
        with self._watch.checking():
            step = step or self._steps.start(batch, drafts)
            if not self._speculator.promising:
                self._steps.follow(step, self.scheduler.running)
            outputs = step.wait()
            seconds = self._clock() - began
        self.scheduler.advance(batch, seconds)
        self._speculator.observe_step(seconds)
        self.totals.steps += 1
        for sequence, span in batch.items():
            rows = outputs[step.firsts[sequence] :][: span.outputs]
            self._deliver(self.jobs[sequence], rows, drafts.get(sequence, []), bool(span.top_k))
        # A snapshot can take milliseconds, so every token goes out first.
        for sequence in batch:
            if sequence.computed:
                self.scheduler.record(sequence)

    def _deliver(self, job: Job, rows: Any, drafts: list[int], partial: bool) -> None:
        """Each row of logits or `Candidates` is sampled as it would be alone, until a draft fails.

        `partial` rows lack the logits that a format may need, so they also end where one begins.
        """
        sequence = job.sequence
        sampled: list[int] = []
        failure = None
        accepted = 0
        try:
            if sequence.pooler and len(rows):
                sequence.pooler.add(rows, sequence.computed)
                rows = rows[:0]
            if sequence.scoring:
                rows = job.score_prompt(rows)
            for accepted in range(len(rows)):
                sampled.append(token := job.sample(rows[accepted]))
                if accepted == len(drafts) or token != drafts[accepted]:
                    break
                if job.cancelled or job.stop_reason() or (partial and job.restricted):
                    break
        except BaseException as error:  # a panic in a grammar's Rust code is no Exception
            DeviceError.raise_if_behind(error)
            failure = error
        if drafts:
            self._kv.rewind(sequence, len(drafts) - accepted)
        if counted := self._speculator.observe(sequence, sampled):
            job.count_drafts(*counted)

        if failure is not None:
            if not isinstance(failure, PintpotError):
                log.error("a request's logits processor failed", exc_info=failure)
            job.bad_request = isinstance(failure, RequestError)
            self._finish(job, "error", str(failure), keep=not isinstance(failure, ModelError))
        elif reason := job.stop_reason():
            self._finish(job, reason)
        elif job.fills_context:
            self.scheduler.remove(sequence)
            job.shift()
            self.scheduler.add(sequence, first=True)
        elif not job.guessed:
            self._steps.take_back(sequence)

    def _finish(
        self, job: Job, reason: Reason, error: str | None = None, keep: bool = True
    ) -> None:
        job.note_progress()
        self._steps.take_back(job.sequence)
        self.scheduler.remove(job.sequence, keep)
        self._speculator.remove(job.sequence)
        del self.jobs[job.sequence]
        job.finish(reason, error)
