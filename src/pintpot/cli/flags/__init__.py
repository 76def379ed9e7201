"""A command's settings: from its flags, then the environment, then a file."""

import argparse
from collections.abc import Collection, Mapping
from typing import Any

from pintpot.cli.flags.config import read_config
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import Adapted, adapt, sampling_values
from pintpot.migrate.flags.table import TABLE
from pintpot.options import Options
from pintpot.options.flag import Group
from pintpot.options.reading import ParsedFlags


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


def as_served(options: Options) -> Options:
    """A server, unlike one run of a model, keeps its prompts unless it is told not to."""
    if options.disk_cache.slot_save_path or options.disk_cache.cache_disk == 0:
        return options
    from pintpot.core.cache_dir import prompts_dir

    return options.with_values(slot_save_path=str(prompts_dir()))


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    return sampling_values(vars(args))


def _variables(
    groups: Collection[Group], environ: Mapping[str, str], overridden: Collection[str]
) -> ParsedFlags:
    def is_usable(name: str) -> bool:
        """A variable that cannot be read is no error if a flag replaces it."""
        trial, found = ParsedFlags(TABLE, groups), TABLE.by_variable(name)
        trial.read_variables({name: environ[name]})
        return not (trial.problems and found and found.flag.key in overridden)

    reading = ParsedFlags(TABLE, groups)
    reading.read_variables({name: environ[name] for name in sorted(environ) if is_usable(name)})
    return reading
