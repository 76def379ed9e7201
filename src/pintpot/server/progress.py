"""Progress as JSON, with llama-server's names and the time that is left."""

from pintpot.runtime import Progress
from pintpot.server.http.json_io import Json


def prompt_progress(progress: Progress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": counts | times_ms(progress.seconds, progress.seconds_left)}


def times_ms(seconds: float, left: float | None) -> Json:
    left_ms = None if left is None else round(1000 * left)
    return {"time_ms": round(1000 * seconds), "time_left_ms": left_ms}
