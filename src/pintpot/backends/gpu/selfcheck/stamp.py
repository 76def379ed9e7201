"""What the first start's check leaves on the disk for later starts. Losing it only costs time."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Verdict(NamedTuple):
    without: tuple[str, ...] = ()  # the features that had to be turned off
    cause: str = ""  # what went wrong with them on


class Stamp:
    def __init__(self, path: Path) -> None:
        self.path, self._running = path, path.with_suffix(".running")

    def read(self) -> Verdict | None:
        try:
            without, cause = json.loads(self.path.read_bytes())
            return Verdict(tuple(without), cause)
        except (OSError, ValueError, TypeError):
            return None

    def write(self, verdict: Verdict) -> None:
        _write(self.path, json.dumps(verdict))

    @property
    def crashed(self) -> bool:
        """Whether a check began, and then took its process or its GPU down."""
        return self._running.exists()

    def begin(self) -> None:
        _write(self._running, "")

    def end(self) -> None:
        with suppress(OSError):
            self._running.unlink()


def verdicts_in(folder: Path) -> list[Verdict]:
    """Of every stamp below it."""
    stamps = map(Stamp, sorted({path.with_suffix("") for path in folder.glob("*/checked-*")}))
    found = (Verdict(cause="The check crashed") if s.crashed else s.read() for s in stamps)
    return [verdict for verdict in found if verdict]


def _write(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
