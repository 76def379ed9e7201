"""Looking a name up among the models on this machine. Nothing here opens a path or downloads."""

import difflib
import re
from collections.abc import Iterable

from pintpot.errors import ModelError
from pintpot.hub.files import DEFAULT_QUANT
from pintpot.hub.stores import LocalModel, stored_models


class ModelNotFoundError(ModelError):
    """No model on this machine has the name."""


def local_models(unfinished: bool = False) -> list[LocalModel]:
    """One for each name, newest first."""
    by_name: dict[str, LocalModel] = {}
    for model in sorted(stored_models(), key=lambda model: not model.is_whole):
        if model.is_whole or unfinished:
            by_name.setdefault(model.name.lower(), model)
    return sorted(by_name.values(), key=lambda model: -model.modified)


def find_local(name: str) -> LocalModel | None:
    """A repository's name alone means its Q4_K_M if that is here, and else its newest quant."""
    found = matching(name, local_models())
    usual = (each for each in found if each.name.upper().endswith(f":{DEFAULT_QUANT}"))
    return next(usual, found[0] if found else None)


def find_exact(name: str) -> LocalModel | None:
    """By the name as it is listed, in either case. Ollama's `:latest` may be left out."""
    return next(iter(_named(name, local_models())), None)


def matching(name: str, models: Iterable[LocalModel]) -> list[LocalModel]:
    """Those with this name. Failing that, those that it is short for."""
    models = list(models)
    short = re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name.lower().removesuffix(":latest"))
    if found := _named(name, models) or _named(short, models):
        return found
    repo, _, quant = short.partition(":")
    if quant:
        return _named(f"{repo}:UD-{quant}", models)
    return [each for each in models if "/" in repo and each.name.lower().startswith(f"{repo}:")]


def not_found(name: str) -> ModelNotFoundError:
    near = difflib.get_close_matches(name[:200], [each.name for each in local_models()], 1)
    guess = f" Did you mean {near[0]}?" if near else ""
    return ModelNotFoundError(
        f"There is no model called {name[:200]!r} on this machine.{guess} `pintpot list` shows "
        "those that are here, and `pintpot pull` downloads one."
    )


def _named(name: str, models: list[LocalModel]) -> list[LocalModel]:
    for wanted in (name.lower(), f"{name.lower()}:latest"):
        if found := [model for model in models if model.name.lower() == wanted]:
            return found
    return []
