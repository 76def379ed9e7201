"""Keeps one model in memory at a time: the one that the request at the head of the queue names."""

import ctypes
import gc
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from pintpot.engine import Stats
from pintpot.errors import ModelError, PintpotError, QueueFullError, UnavailableError
from pintpot.runtime.catalog import Catalog, Entry, UnknownModelError
from pintpot.runtime.runtime import ModelInfo, Runtime

log = logging.getLogger(__name__)

STOPPING = "pintpot stopped before the answer was complete."
_SENDING_SECONDS = 0.2


class LoadError(ModelError):
    """The model that a request names could not be loaded. Others still can be."""


class Status(NamedTuple):
    """Of one model. The values are llama-server's."""

    value: Literal["loaded", "loading", "unloaded"]
    info: ModelInfo | None = None  # as it was last loaded
    error: str | None = None  # why it last failed to load
    expires_in: float = math.inf  # seconds until it is unloaded, if no request comes
    seconds: float | None = None  # that it has been loading
    seconds_left: float | None = None  # going by earlier loads


class Lease:
    """A request's hold on a model. Release it, whether or not it was granted."""

    def __init__(self, switcher: "Switcher", entry: Entry, keep_alive: float | None) -> None:
        self.entry = entry
        self.keep_alive = keep_alive
        self.runtime: Future[Runtime] = Future()
        self.runtime.set_running_or_notify_cancel()  # only `release` takes it out of the queue
        self._switcher = switcher

    def release(self) -> None:
        """From any thread, and as often as you like."""
        self._switcher.release(self)


class Switcher:
    """Safe to share among threads. Its own thread does all loading and unloading.

    A request for another model waits for the running ones, and later ones wait behind it. Once a
    model is loaded, all that wait for it start together.
    """

    def __init__(
        self,
        catalog: Catalog,
        runtime: Runtime | None = None,  # already loaded; the switcher closes it
        idle_seconds: float = math.inf,
        max_queue: int = 64,
    ) -> None:
        self.catalog = catalog
        self._idle_seconds = idle_seconds
        self._max_queue = max_queue
        self._changed = threading.Condition()  # guards all that follows
        self._entry: Entry | None = None  # the last that was loaded
        self._runtime: Runtime | None = None
        self._loading: Entry | None = None
        self._loading_since = 0.0
        self._is_unwanted = False  # the model that is loading, once its requests end
        self._load_seconds: dict[Entry, float] = {}
        self._unloading = False
        self._waiting: list[Lease] = []
        self._holders: set[Lease] = set()
        self._onlookers = 0
        self._keep_alive = idle_seconds
        self._idle_since = time.monotonic()
        self._past: dict[Entry, Status] = {}
        self._ended = Stats()  # the totals of the models that have gone
        self._refusal: str | None = None  # once it has stopped
        self._closed = False
        self._fault: str | None = None
        self.cache_folder: str | None = None  # where `close` has yet to save prompts
        self.on_fault: Callable[[], None] = lambda: None
        if runtime:
            self._adopt(catalog.find(runtime.name), runtime)
        self._thread = threading.Thread(target=self._run, name="pintpot-switcher", daemon=True)
        self._thread.start()

    def find(self, name: str | None) -> Entry:
        """With no name, the model that was used last. It may read the disk."""
        name, last = name or "", self.latest
        if last and name.startswith("claude-"):  # Claude Code's side jobs name its makers' models
            with suppress(UnknownModelError):
                return self.catalog.find(name)
            name = ""
        if last and name in ("", last.name):  # unless it is in memory, it may have been deleted
            return last if last == self.loaded else self.catalog.find(last.name)
        return self.catalog.find(name)

    def acquire(self, entry: Entry, keep_alive: float | None = None) -> Lease:
        """Never blocks. `keep_alive` is the idle seconds before unloading; negative is for ever."""
        lease = Lease(self, entry, keep_alive)
        with self._changed:
            if refusal := self.fault or self._refusal:
                raise UnavailableError(refusal)
            if self._runtime and entry == self._entry and not (self._waiting or self._unloading):
                self._grant(lease, self._runtime)
                return lease
            if len(self._waiting) > self._max_queue:
                raise QueueFullError(self._max_queue)
            self._waiting.append(lease)
            self._changed.notify_all()
        return lease

    def release(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._holders:
                self._holders.remove(lease)
                self._idle_since = time.monotonic()
            elif lease in self._waiting:
                self._fail([lease], UnavailableError("The request was cancelled."))
            if self._waiting or self._keep_alive < math.inf or self._closed:
                self._changed.notify_all()

    def unload(self, entry: Entry) -> None:
        """Unload it once its requests have ended. Blocks only if it is loaded and has none."""
        with self._changed:
            if entry == self._loading:
                self._is_unwanted = True
            elif entry == self._entry:
                self._keep_alive = 0
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: (
                        not self._unloading
                        and (not self._runtime or self._holders or self._keep_alive or self._closed)
                    )
                )

    @contextmanager
    def peek(self, entry: Entry | None = None) -> Iterator[Runtime | None]:
        """The loaded model, if it is `entry`. This neither wakes it nor keeps it awake."""
        with self._changed:
            runtime = self._runtime if entry in (None, self._entry) else None
            self._onlookers += runtime is not None
        try:
            yield runtime
        finally:
            with self._changed:
                self._onlookers -= runtime is not None
                if self._unloading:
                    self._changed.notify_all()

    @property
    def latest(self) -> Entry | None:
        """The model that is loading, or else was loaded last."""
        return self._loading or self._entry

    @property
    def loaded(self) -> Entry | None:
        with self._changed:
            return self._entry if self._runtime else None

    @property
    def fault(self) -> str | None:
        """Why an engine stopped by itself. Nothing is served after that."""
        with self._changed:
            return self._fault or (self._runtime.fault if self._runtime else None)

    def status(self, entry: Entry) -> Status:
        with self._changed:
            past = self._past.get(entry, Status("unloaded"))
            if self._runtime and entry == self._entry:
                idle = 0 if self._holders else time.monotonic() - self._idle_since
                return Status("loaded", past.info, expires_in=max(0, self._keep_alive - idle))
            if entry != self._loading:
                return past
            seconds, expected = time.monotonic() - self._loading_since, self._load_time(entry)
            left = expected - seconds if expected > seconds else None
            return Status("loading", past.info, seconds=seconds, seconds_left=left)

    def stats(self) -> Stats:
        """The loaded model's, with totals over all models, and the requests that wait for one."""
        with self._changed:
            stats = self._runtime.stats() if self._runtime else Stats()
            waiting, totals = stats.waiting + len(self._waiting), self._ended.totals + stats.totals
        return replace(stats, waiting=waiting, totals=totals)

    def stop(self, why: str = STOPPING) -> None:
        """Fail the requests that wait, and take no more."""
        with self._changed:
            self._refusal = self._refusal or why
            self._fail(self._waiting, UnavailableError(self._refusal))

    def close(self) -> None:
        """Save the cache and free the model. It waits for a load that has begun."""
        self.stop()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._unload() if self._unloading else self._load()
            self._unload()
        except BaseException as error:  # or every request would wait for ever
            log.exception("a model could not be unloaded")
            self._note_fault(f"A model could not be unloaded: {error}")

    def _wait_for_work(self) -> bool:
        """Until it has marked a model as loading or unloading. False once closed."""
        with self._changed:
            while not self._closed:
                runtime, seconds = self._runtime, math.inf
                # Those behind a request that gave up need not wait.
                while runtime and self._waiting and self._waiting[0].entry == self._entry:
                    self._grant(self._waiting.pop(0), runtime)
                if not runtime and self._waiting:
                    self._loading, self._loading_since = self._waiting[0].entry, time.monotonic()
                    self._is_unwanted = False
                    return True
                if runtime and not self._holders:
                    seconds = self._idle_since + self._keep_alive - time.monotonic()
                    if self._waiting or seconds <= 0:
                        self._unloading = True
                        return True
                self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
        return False

    def _load(self) -> None:
        entry = self._loading
        assert entry
        log.info("loading %s", entry.name)
        try:
            runtime = self.catalog.load(entry)
        except Exception as error:
            expected = isinstance(error, PintpotError)
            cause = str(error) if expected else f"It failed with {error!r}."
            message = f"{entry.name} could not be loaded. {cause}"
            log.error("%s", message, exc_info=not expected)
        else:
            with self._changed:
                self._load_seconds[entry] = seconds = time.monotonic() - self._loading_since
            log.info("loaded %s in %.1f s", entry.name, seconds)
            self._adopt(entry, runtime)
            return
        _free_memory()
        with self._changed:
            self._past[entry], self._loading = Status("unloaded", error=message), None
            self._fail([each for each in self._waiting if each.entry == entry], LoadError(message))

    def _load_time(self, entry: Entry) -> float:
        """As long as last time, or else in proportion to the others. 0 if there were none."""
        past = self._load_seconds
        size = sum(each.size for each in past)
        return past.get(entry, sum(past.values()) * entry.size / size if size else 0.0)

    def _adopt(self, entry: Entry, runtime: Runtime) -> None:
        with self._changed:
            self._entry, self._runtime, self._loading = entry, runtime, None
            self._past[entry] = Status("unloaded", runtime.info())
            if runtime.stats().disk.limit_bytes:
                self.cache_folder = runtime.plan.disk_cache.folder
            self._keep_alive, self._idle_since = self._idle_seconds, time.monotonic()
            for lease in [each for each in self._waiting if each.entry == entry]:
                self._waiting.remove(lease)
                self._grant(lease, runtime)
            if self._is_unwanted:
                self._keep_alive = 0
        runtime.on_fault(self._note_fault)

    def _unload(self) -> None:
        with self._changed:
            runtime, self._runtime, self._unloading = self._runtime, None, True
            if runtime:
                self._fault = self._fault or runtime.fault
                self._ended = Stats(totals=self._ended.totals + runtime.stats().totals)
            self._changed.wait_for(lambda: not self._onlookers)
        try:
            if runtime:
                runtime.close()
            if runtime and not self._closed:
                runtime.discard()
                name, tokenizer, runtime = runtime.name, weakref.ref(runtime.tokenizer), None
                _free_memory()
                if tokenizer() and not self._waiting:  # the last answer was still being sent
                    time.sleep(_SENDING_SECONDS)
                    _free_memory()
                log.info("unloaded %s", name)
        finally:
            with self._changed:
                self._unloading, self.cache_folder = False, None
                self._changed.notify_all()

    def _grant(self, lease: Lease, runtime: Runtime) -> None:
        if lease.keep_alive is not None:
            self._keep_alive = math.inf if lease.keep_alive < 0 else lease.keep_alive
        self._holders.add(lease)
        lease.runtime.set_result(runtime)

    def _fail(self, leases: list[Lease], error: PintpotError) -> None:
        for lease in list(leases):
            self._waiting.remove(lease)
            lease.runtime.set_exception(error)
        self._changed.notify_all()

    def _note_fault(self, cause: str) -> None:
        self._fault = cause
        self.stop(cause)
        self.on_fault()


def _free_memory() -> None:
    gc.unfreeze()  # a server freezes what it has loaded, to keep collections short
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)
