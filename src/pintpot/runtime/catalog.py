"""The models that a server offers, by the names that requests give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pintpot.errors import RequestError, UnavailableError
from pintpot.runtime.runtime import Runtime


class UnknownModelError(RequestError):
    """A request names a model that is not on this machine."""


@dataclass(frozen=True)
class Entry:
    """A model that can be loaded with no download."""

    name: str
    path: Path
    size: int = field(default=0, compare=False)  # bytes, if known


class Catalog(Protocol):
    def entries(self) -> list[Entry]: ...

    def find(self, name: str) -> Entry:
        """Raises UnknownModelError. The name is a client's, so it is never taken for a path."""

    def load(self, entry: Entry) -> Runtime: ...


class OneModel:
    """Any name means the one model, so that clients need not be told what it is called."""

    def __init__(self, runtime: Runtime, reload: Callable[[], Runtime] | None = None) -> None:
        self._entry = Entry(runtime.name, runtime.checkpoint.path)
        self._reload = reload

    def entries(self) -> list[Entry]:
        return [self._entry]

    def find(self, name: str) -> Entry:
        return self._entry

    def load(self, entry: Entry) -> Runtime:
        if self._reload is None:
            raise UnavailableError("This server cannot load its model again.")
        return self._reload()
