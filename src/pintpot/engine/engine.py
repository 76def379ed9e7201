"""The engine's thread: takes requests from any other, and runs steps while there is work."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from pintpot.core.config import EngineConfig
from pintpot.core.step import SHORT_SPAN, Backend, pages_for
from pintpot.engine.engine_core import EngineCore
from pintpot.engine.job import Job, OnEvent
from pintpot.engine.prefix_cache import persistence
from pintpot.engine.prefix_cache.folder import Folder
from pintpot.engine.prefix_cache.tiers import TieredCache
from pintpot.engine.progress import Meter, Progress
from pintpot.engine.request import Request
from pintpot.engine.stats import Clock, Stats
from pintpot.errors import (
    DeviceError,
    QueueFullError,
    RequestError,
    UnavailableError,
    WeightsChangedError,
)
from pintpot.formats.mapped_file import FileWatcher

log = logging.getLogger(__name__)

SAVE_SECONDS = 20.0
"""From `close` to the last write. Service managers commonly kill 30 seconds after SIGTERM."""

IDLE_SECONDS = 5.0
"""With no request for this long, the cache is saved. The calls of a tool loop come sooner."""

CLOSED = "The engine was closed before this request finished."
FAULTED = "The engine has stopped after a fault, which is in the log. Load the model again."


class Handle:
    """Lets the caller watch or cancel a submitted request."""

    def __init__(self, job: Job, meter: Meter) -> None:
        self._job = job
        self._meter = meter

    def progress(self) -> Progress | None:
        """None while it waits in the queue. Safe from any thread."""
        return self._meter.read()

    def cancel(self) -> None:
        """End it before the next step, and cache what it has computed. Safe from any thread."""
        self._job.cancelled = True


class Engine:
    """Runs requests on a back end, which it alone may use until `close`."""

    def __init__(
        self,
        backend: Backend,
        config: EngineConfig,
        banned_tokens: Iterable[int] = (),
        *,
        cache_folder: Folder | None = None,  # the engine closes it
        clock: Clock = time.perf_counter,  # times steps, to share them out
        watch: FileWatcher | None = None,  # of the files that the back end reads
        prefill_rate: float = 0.0,  # predicted tokens/s, for the first prompt's time left
    ) -> None:
        capacity, ctx_size, parallel = backend.capacity, config.ctx_size, config.parallel
        if (
            capacity.pages < pages_for(ctx_size)
            or min(capacity.slots, capacity.step_spans, capacity.step_outputs) < parallel
            or capacity.step_tokens
            < max(config.ubatch_size, SHORT_SPAN) + (parallel - 1) * SHORT_SPAN
        ):
            raise ValueError(f"{capacity} is too small for {config}")
        self._config, self._prefill_rate = config, prefill_rate
        self._vocab_size = backend.vocab_size
        self._process = os.getpid()
        self._banned = np.unique(np.fromiter(banned_tokens, np.int32))

        # Only the engine's thread changes these.
        self._tiers = TieredCache(backend, config.cache_ram_bytes, cache_folder)
        persistence.load(self._tiers)
        self._core = EngineCore(backend, self._tiers, config, clock, watch or FileWatcher())

        self._changed = threading.Condition()  # guards the next five
        self._inbox: list[Job] = []
        self._accepted: dict[Job, Meter] = {}  # some may have ended since
        self._on_fault: Callable[[str], None] | None = None
        self._closed_at: float | None = None
        self._fault: str | None = None  # why it stopped by itself
        self._thread = threading.Thread(target=self._run, name="pintpot-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, on_event: OnEvent) -> Handle:
        """Queue a request, or raise RequestError or QueueFullError at once.

        `on_event` runs on the engine's thread, so it must not block. Its last event is always the
        one Finish. If it raises, its request is cancelled.
        """
        job = Job(request, on_event, self._config, self._vocab_size, self._banned)
        if os.getpid() != self._process:
            raise RequestError(
                "This model was loaded before the process forked, and its threads stayed behind. "
                "Load it in the process that uses it."
            )
        with self._changed:
            if self._fault:
                raise UnavailableError(self._fault)
            if self._closed_at is not None:
                raise RequestError("The engine has been closed, and takes no more requests.")
            self._accepted = {
                j: m for j, m in self._accepted.items() if not (j.ended or j.cancelled)
            }
            if len(self._accepted) >= self._config.parallel + self._config.max_queue:
                raise QueueFullError(self._config.max_queue)
            self._accepted[job] = meter = Meter(job.sequence, self._core.totals, self._prefill_rate)
            self._inbox.append(job)
            self._changed.notify()
        return Handle(job, meter)

    def progress(self) -> list[Progress]:
        """Of each running request, oldest first. Safe from any thread."""
        with self._changed:
            meters = [meter for job, meter in self._accepted.items() if not job.ended]
        return list(filter(None, map(Meter.read, meters)))

    def stats(self) -> Stats:
        """Safe from any thread, and never waits for a step, so its figures may be a step apart."""
        tiers, scheduler = self._tiers, self._core.scheduler
        running = list(scheduler.running)
        pages = tiers.pages.size - tiers.pages.free
        device = tiers.device.report()
        used = pages * tiers.device.page_bytes
        used += (device.snapshots + len(running)) * tiers.device.slot_bytes
        return Stats(
            running=len(running),
            waiting=len(self._inbox) + len(scheduler.waiting),
            total_pages=tiers.pages.size,
            active_pages=len({page for each in running for page in each.pages.tolist()}),
            device=replace(device, pages=pages, used_bytes=used),
            ram=tiers.ram.report(),
            disk=tiers.disk.report(),
            totals=replace(self._core.totals),
        )

    def close(self) -> None:
        """Fail unfinished requests after the current step, save the cache, and stop.

        The back end stays open.
        """
        if os.getpid() != self._process:  # a forked child has no engine thread to stop
            return
        self._mark_closed()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def wait_for_fault(self) -> bool:
        """Block until the engine stops. True if it did so by itself, and not for `close`."""
        self._thread.join()
        return self._fault is not None

    @property
    def fault(self) -> str | None:
        """Why it stopped by itself, if it did."""
        return self._fault

    def on_fault(self, callback: Callable[[str], None]) -> None:
        """Call back with the cause, once a fault has stopped it and failed its requests."""
        with self._changed:
            self._on_fault, fault = callback, self._fault
        if fault:
            callback(fault)

    def _mark_closed(self) -> float:
        with self._changed:
            if self._closed_at is None:
                self._closed_at = time.monotonic()
                if folder := self._tiers.disk.folder:
                    folder.announce_closing()
            self._changed.notify()
            return self._closed_at

    def _run(self) -> None:
        try:
            self._serve()
            persistence.save(self._tiers, self._mark_closed() + SAVE_SECONDS)
        except DeviceError as error:  # nothing more is saved, and what is on the disk stays
            log.error("%s", error)
            with self._changed:
                self._fault = str(error)
        except BaseException:
            log.exception("the engine stopped, and its cache was not saved")
            with self._changed:
                self._fault = FAULTED if self._closed_at is None else self._fault
        finally:
            # Reached by a fault in the engine itself too, so that no caller waits for ever.
            self._tiers.disk.deadline = self._mark_closed() + SAVE_SECONDS
            for job in [*self._core.jobs.values(), *self._inbox]:
                job.finish("error", self._fault or CLOSED)
            try:
                self._tiers.disk.close()
            finally:
                if self._fault and self._on_fault:
                    self._on_fault(self._fault)

    def _serve(self) -> None:
        try:
            while self._collect():
                self._core.step()
                with self._changed:
                    for meter in self._accepted.values():
                        meter.note_step()
                if self._tiers.disk.folder and not self._wait_for_work(IDLE_SECONDS):
                    persistence.save_latest(self._tiers, self._has_work)
            self._core.fail_all(CLOSED)
        except WeightsChangedError as error:
            log.error("%s", error)
            with self._changed:
                self._fault = str(error)
            self._core.fail_all(str(error), keep=False)  # earlier steps were checked

    def _has_work(self) -> bool:
        return self._closed_at is not None or bool(self._inbox or self._core.jobs)

    def _wait_for_work(self, seconds: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(self._has_work, seconds)

    def _collect(self) -> bool:
        """Sleep until there is work, and queue what has arrived. False once closed."""
        self._wait_for_work()
        with self._changed:
            if self._closed_at is not None:
                return False
            while self._inbox:  # one by one, so that a fault here loses none
                self._core.add(self._inbox.pop(0))
        return True
