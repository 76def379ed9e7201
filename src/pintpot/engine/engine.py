"""The engine's thread: takes requests from any other, and runs steps while there is work."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable

import numpy as np

from pintpot.engine.job import Job
from pintpot.engine.memory import Memory
from pintpot.engine.request import Event, Finish, Reason, Request
from pintpot.engine.sampling import Logits
from pintpot.engine.scheduler import Scheduler
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Stats, Tier, Totals
from pintpot.errors import PintpotError, QueueFullError, RequestError
from pintpot.step import SHORT_SPAN, Backend, pages_for

log = logging.getLogger(__name__)


class Handle:
    """The caller's hold on a submitted request."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def prompt_read(self) -> int:
        """How many of the prompt's tokens are read or reused so far: 0 while it is queued."""
        sequence = self._job.sequence
        return min(sequence.read, sequence.prompt_length)

    def cancel(self) -> None:
        """End it before the next step, and cache what it has read. Safe from any thread, twice."""
        self._job.cancelled = True


class Engine:
    """Runs requests on a back end, which it alone may use until `close`."""

    def __init__(
        self,
        backend: Backend,
        ctx_size: int,
        parallel: int,
        ubatch_size: int,
        banned_tokens: Iterable[int] = (),
        *,
        max_queue: int = 64,
    ) -> None:
        capacity = backend.capacity
        if (
            capacity.pages < pages_for(ctx_size)
            or min(capacity.slots, capacity.step_spans, capacity.step_outputs) < parallel
            or capacity.step_tokens < max(ubatch_size, SHORT_SPAN) + (parallel - 1) * SHORT_SPAN
        ):
            raise ValueError(f"{capacity} is too small for {ctx_size=} {parallel=} {ubatch_size=}")
        self.ctx_size = ctx_size
        self._backend = backend
        self._parallel = parallel
        self._max_queue = max_queue
        self._process = os.getpid()
        self._banned = np.fromiter(banned_tokens, np.int32)

        # Only the engine's thread touches these.
        self._memory = Memory(backend)
        self._scheduler = Scheduler(self._memory, parallel, ubatch_size)
        self._jobs: dict[Sequence, Job] = {}

        self._changed = threading.Condition()  # guards the next two
        self._inbox: list[Job] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="pintpot-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, on_event: Callable[[Event], object]) -> Handle:
        """Queue a request, or raise RequestError or QueueFullError at once.

        `on_event` runs on the engine's thread, so it must not block. Its last event is always the
        one Finish. If it raises, its request is cancelled.
        """
        return self._enqueue(self._job(request, on_event))

    def generate(self, request: Request) -> Generator[Event, None, None]:
        """Check a request now, and run it when iterated. Closing the iterator cancels it."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        job = self._job(request, events.put)

        def stream() -> Generator[Event, None, None]:
            handle = self._enqueue(job)
            try:
                while not isinstance(event := events.get(), Finish):
                    yield event
                yield event
            finally:
                handle.cancel()

        return stream()

    def stats(self) -> Stats:
        """The state after the last step. Safe from any thread, and never waits for a step."""
        running, memory = len(self._scheduler.running), self._memory
        return Stats(
            running=running,
            waiting=len(self._inbox) + len(self._scheduler.waiting),
            device=Tier(
                pages=memory.pages.size - memory.pages.free,
                snapshots=max(0, memory.slots.size - memory.slots.free - running),
            ),
            total_pages=memory.pages.size,
            totals=Totals(),
        )

    def close(self) -> None:
        """Fail unfinished requests after the current step, and stop. The back end stays open."""
        if os.getpid() != self._process:  # a forked child has no engine thread to stop
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _job(self, request: Request, on_event: Callable[[Event], object]) -> Job:
        return Job(request, on_event, self.ctx_size, self._backend.vocab_size, self._banned)

    def _enqueue(self, job: Job) -> Handle:
        if os.getpid() != self._process:
            raise RequestError(
                "This model was loaded before the process forked, and its threads stayed behind. "
                "Load it in the process that uses it."
            )
        with self._changed:
            if self._closed:
                raise RequestError("The engine has been closed, and takes no more requests.")
            if len(self._inbox) + len(self._jobs) >= self._parallel + self._max_queue:
                raise QueueFullError(self._max_queue)
            self._inbox.append(job)
            self._changed.notify()
        return Handle(job)

    def _run(self) -> None:
        try:
            while self._collect():
                for job in [job for job in self._jobs.values() if job.cancelled]:
                    self._finish(job, "cancelled")
                try:
                    self._step()
                except Exception as error:
                    log.exception("a step failed")
                    for sequence in list(self._scheduler.running):
                        self._finish(self._jobs[sequence], "error", f"A step failed: {error}")
        finally:
            # Reached by a fault in the engine itself too, so that no caller waits for ever.
            with self._changed:
                self._closed = True
            for job in [*self._jobs.values(), *self._inbox]:
                job.finish("error", "The engine was closed before this request finished.")

    def _collect(self) -> bool:
        """Sleep until there is work, and queue what has arrived. False once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._inbox or self._jobs)
            if self._closed:
                return False
            arrived, self._inbox = self._inbox, []
        for job in arrived:
            self._jobs[job.sequence] = job
            self._scheduler.add(job.sequence)
        return True

    def _step(self) -> None:
        batch = self._scheduler.schedule()
        if not batch:
            return
        rows = iter(self._backend.step(list(batch.values())))
        for sequence, span in batch.items():
            sequence.advance(len(span.tokens))
            self._deliver(self._jobs[sequence], next(rows) if span.outputs else None)
        # Copying a slot takes milliseconds, so every token goes out first.
        for sequence in batch:
            if sequence.read == sequence.prompt_length:
                self._memory.snapshot(sequence)

    def _deliver(self, job: Job, logits: Logits | None) -> None:
        try:
            if logits is not None:
                job.sample(logits)
        except Exception as error:
            if not isinstance(error, PintpotError):
                log.exception("a request's guide failed")
            self._finish(job, "error", str(error))
            return
        if reason := job.outcome():
            self._finish(job, reason)

    def _finish(self, job: Job, reason: Reason, error: str | None = None) -> None:
        self._scheduler.remove(job.sequence, keep=reason != "error")
        del self._jobs[job.sequence]
        job.finish(reason, error)
