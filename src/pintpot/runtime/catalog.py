"""The models that a server offers, by the names that requests give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pintpot.errors import ModelError, RequestError, UnavailableError
from pintpot.hub.local import find_local, not_found
from pintpot.hub.stores import LocalModel
from pintpot.loader.details import ModelDetails, describe, runnable_models
from pintpot.runtime.runtime import Runtime


class UnknownModelError(RequestError):
    """A request names a model that is not on this machine, or that cannot be run."""


@dataclass(frozen=True)
class Entry:
    """A model that can be loaded with no download."""

    name: str
    path: Path
    size: int = field(default=0, compare=False)  # bytes, if known
    embeds: bool = field(default=False, compare=False)  # it is not for chat


class Catalog(Protocol):
    def entries(self) -> list[Entry]: ...

    def find(self, name: str) -> Entry:
        """Raises UnknownModelError. The name is a client's, so it is never taken for a path."""

    def load(self, entry: Entry) -> Runtime: ...


class OneModel:
    """Any name means the one model, so that clients need not be told what it is called."""

    def __init__(self, runtime: Runtime, reload: Callable[[Entry], Runtime] | None = None) -> None:
        path = runtime.checkpoint.path.absolute()
        self._entry = Entry(runtime.name, path, embeds=bool(runtime.pooling))
        self._reload = reload

    def entries(self) -> list[Entry]:
        return [self._entry]

    def find(self, name: str) -> Entry:
        return self._entry

    def load(self, entry: Entry) -> Runtime:
        if self._reload is None:
            raise UnavailableError("This server cannot load its model again.")
        return self._reload(entry)


class LocalModels:
    """Those that `pintpot list` shows. One that is pulled later is served too."""

    def __init__(self, load: Callable[[Entry], Runtime]) -> None:
        self._load = load

    def entries(self) -> list[Entry]:
        return [_entry(*each) for each in runnable_models()]

    def find(self, name: str) -> Entry:
        if model := find_local(name):
            try:
                return _entry(model, describe(model))
            except ModelError as error:  # now, before the loaded model has made way for it
                raise UnknownModelError(f"{model.name} cannot be run. {error}") from None
        if name or not (entries := self.entries()):
            raise UnknownModelError(str(not_found(name)))
        if len(entries) > 1:
            raise UnknownModelError(
                f"Name a model in 'model', such as {entries[0].name!r}. /v1/models lists them."
            )
        return entries[0]

    def load(self, entry: Entry) -> Runtime:
        return self._load(entry)


def _entry(model: LocalModel, details: ModelDetails) -> Entry:
    return Entry(model.name, model.path, model.size, details.embeds)
