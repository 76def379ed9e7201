"""Progress and the time that is left: as JSON, with llama-server's names, and in the log."""

import logging

from pintpot.core.units import duration
from pintpot.engine.reports import QUIET_SECONDS, reading
from pintpot.runtime import Progress
from pintpot.runtime.switcher import Switcher
from pintpot.server.http.json_io import Json
from pintpot.server.http.log import STATUS

log = logging.getLogger(__name__)


def prompt_progress(progress: Progress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": counts | times_ms(progress.seconds, progress.seconds_left)}


def times_ms(seconds: float, left: float | None) -> Json:
    left_ms = None if left is None else round(1000 * left)
    return {"time_ms": round(1000 * seconds), "time_left_ms": left_ms}


class ProgressLog:
    """Says how far a long load or prompt has got. Call `tick` about once a second."""

    def __init__(self, models: Switcher) -> None:
        self._models = models
        self._is_showing = False

    def tick(self) -> None:
        if (text := self._describe()) or self._is_showing:
            log.info("%s", text, extra=STATUS)
        self._is_showing = bool(text)

    def _describe(self) -> str:
        with self._models.peek() as runtime:
            prompts = [each for each in runtime.progress() if each.reading] if runtime else []
        if prompts and prompts[0].seconds >= QUIET_SECONDS:
            others = f"; {len(prompts) - 1} more after it" if prompts[1:] else ""
            return reading(prompts[0]) + others
        if entry := self._models.latest:
            status = self._models.status(entry)
            if status.seconds and status.seconds >= QUIET_SECONDS:
                left = status.seconds_left and f", about {duration(status.seconds_left)} left"
                return f"still loading, after {duration(status.seconds)}{left or ''}"
        return ""
