"""A command's settings: from its flags, then the environment, then the file that --config names."""

import argparse
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pintpot.cli.streams import read_text
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import CommandSettings, adapt, path_keys
from pintpot.migrate.flags.table import BY_KEY, TABLE
from pintpot.options import Options
from pintpot.options.parser import ParsedFlags


def resolve(flags: ParsedFlags, environ: Mapping[str, str]) -> CommandSettings:
    """Raises SettingsError for a value that cannot be read, unless a flag replaces it."""
    variables = ParsedFlags(TABLE, flags.groups)
    variables.read_variables(dict(sorted(environ.items())))
    variables.problems = [each for each in variables.problems if each.key not in flags.values]
    flags.fall_back_on(variables, note_overrides=True)
    for problem in flags.problems:
        raise SettingsError(problem.message)
    if name := flags.values.pop("config", None):
        file = _read_config(name, ParsedFlags(TABLE, flags.groups))
        flags.fall_back_on(file, note_overrides=False)
    settings = adapt(flags.values, environ)
    settings.notes[:0] = flags.notes
    return settings


def as_served(options: Options) -> Options:
    """A server, unlike one run of a model, keeps its prompts unless it is told not to."""
    if options.disk_cache.slot_save_path or options.disk_cache.cache_disk == 0:
        return options
    from pintpot.core.cache_dir import prompts_dir

    return options.with_values(slot_save_path=str(prompts_dir()))


def sampling_from(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling flags that were given, as the engine takes them."""
    keys = [key for key, flag in BY_KEY.items() if flag.group == "sampling"]
    sampling = {key: value for key in keys if (value := getattr(args, key, None)) is not None}
    if "logit_bias" in sampling:
        biases = sampling["logit_bias"].items()
        sampling["logit_bias"] = {int(id): -math.inf if x is False else x for id, x in biases}
    return sampling


def _read_config(name: str, flags: ParsedFlags) -> ParsedFlags:
    """Fills `flags` from TOML, or from the YAML that vLLM's --config takes."""
    from pintpot.migrate.launch.yaml_files import read_vllm_config
    from pintpot.options.config_file import MAX_BYTES, read_toml

    path = Path(os.path.expanduser(name))
    text = read_text(str(path), MAX_BYTES)
    try:
        pairs = read_vllm_config(text) if path.suffix in (".yaml", ".yml") else read_toml(text)
    except SettingsError as error:
        raise SettingsError(f"{name}: {error}") from None
    flags.read_keys(pairs)
    for key in flags.unknown:
        if dict(pairs).get(key, "").startswith("{"):
            raise SettingsError(f"{name}: settings have no sections. Remove the heading {key!r}.")
        raise SettingsError(f"{name}: there is no setting {key!r}.{TABLE.suggestion(key)}")
    for problem in flags.problems:
        raise SettingsError(f"{name}: {problem.message}")
    if "config" in flags.values:
        raise SettingsError(f"{name}: one file of settings cannot name another.")
    for key in path_keys(flags.values) | (flags.values.keys() & {"model"}):
        beside = path.parent / os.path.expanduser(flags.values[key])
        if key != "model" or (os.path.exists(beside) and flags.values[key] != "demo"):
            flags.values[key] = str(beside)
    return flags
