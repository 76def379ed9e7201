"""A command's settings: from its flags, then the environment, then a file."""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from pintpot.cli.flags.config import read_config
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import Adapted, adapt, sampling_values
from pintpot.options.flag import Group
from pintpot.options.lookup import by_variable
from pintpot.options.reading import ParsedFlags
from pintpot.settings import Settings

SERVE_GROUPS: tuple[Group, ...] = (
    "model", "server", "fit", "placement", "rope", "speculation", "images", "cache", "chat",
    "sampling",
)  # fmt: skip


def resolve(flags: ParsedFlags, environ: Mapping[str, str]) -> Adapted:
    """Raises SettingsError for a value that cannot be read."""
    flags.cover(_variables(flags.groups, environ, flags.values), say=True)
    for problem in flags.problems:
        raise SettingsError(problem)
    if file := flags.values.pop("config", None):
        flags.cover(read_config(file, flags.groups), say=False)
    adapted = adapt(flags.values, environ)
    adapted.notes[:0] = flags.notes
    return adapted


def settings_from(chosen: Mapping[str, Any]) -> Settings:
    names = {field.name for field in fields(Settings)}
    return replace(Settings(""), **{key: chosen[key] for key in names & chosen.keys()})


def as_served(settings: Settings) -> Settings:
    """A server, unlike one run of a model, keeps its prompts unless it is told not to."""
    if settings.slot_save_path or settings.cache_disk == 0:
        return settings
    from pintpot.core.cache_dir import prompts_dir

    return replace(settings, slot_save_path=str(prompts_dir()))


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    return sampling_values(vars(args))


def _variables(
    groups: Collection[Group], environ: Mapping[str, str], overridden: Collection[str]
) -> ParsedFlags:
    def is_usable(name: str) -> bool:
        """A variable that cannot be read is no error if a flag replaces it."""
        trial, found = ParsedFlags(groups), by_variable(name)
        trial.read_variables({name: environ[name]})
        return not (trial.problems and found and found.flag.key in overridden)

    reading = ParsedFlags(groups)
    reading.read_variables({name: environ[name] for name in sorted(environ) if is_usable(name)})
    return reading
