"""The file that --config names: TOML, or the YAML that vLLM's --config takes."""

import os
from collections.abc import Collection
from pathlib import Path

from pintpot.cli.streams import read_text
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import path_keys
from pintpot.migrate.flags.table import TABLE
from pintpot.options.flag import Group
from pintpot.options.reading import ParsedFlags


def read_config(name: str, groups: Collection[Group]) -> ParsedFlags:
    from pintpot.migrate.launch import MAX_BYTES, settings_file

    path = Path(os.path.expanduser(name))
    text = read_text(str(path), MAX_BYTES)
    reading = ParsedFlags(TABLE, groups)
    try:
        pairs = settings_file(text, yaml=path.suffix in (".yaml", ".yml"))
        reading.read_keys(pairs)
    except SettingsError as error:
        raise SettingsError(f"{name}: {error}") from None
    for key in reading.unknown:
        if dict(pairs).get(key, "").startswith("{"):
            raise SettingsError(f"{name}: settings have no sections. Remove the heading {key!r}.")
        raise SettingsError(f"{name}: there is no setting {key!r}.{TABLE.suggestion(key)}")
    for problem in reading.problems:
        raise SettingsError(f"{name}: {problem}")
    if "config" in reading.values:
        raise SettingsError(f"{name}: one file of settings cannot name another.")
    for key in path_keys(reading.values) | (reading.values.keys() & {"model"}):
        beside = path.parent / os.path.expanduser(reading.values[key])
        if key != "model" or (os.path.exists(beside) and reading.values[key] != "demo"):
            reading.values[key] = str(beside)
    return reading
