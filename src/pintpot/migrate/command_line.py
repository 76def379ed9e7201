"""Writes settings back as flags, and flags as a shell command. A user's text stays text."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from pintpot.migrate.flags.table import BY_KEY
from pintpot.migrate.launch.command import UNSET
from pintpot.options import lookup, values
from pintpot.options.command_flags import OWN

Lines = list[list[str]]
"""A command: its program, then each flag with its value."""

_ORDER = list(dict.fromkeys([*(flag.key for flag in OWN), *BY_KEY]))


def flags_for(settings: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Lines:
    """Each flag with its value, in the table's order. `names` are another server's, by key."""
    flags = []
    for key in (key for key in _ORDER if key in settings):
        flags += _flag(key, settings[key], names[key] if names else BY_KEY[key].long_name)
    return flags


def shell_command(lines: Lines, environ: Mapping[str, str]) -> str:
    """On one line, which has no backslash to lose."""
    variables = "".join(f"{name}={_quoted(value)} " for name, value in environ.items())
    return variables + " ".join(_quoted(word) for line in lines for word in line) + "\n"


def _quoted(word: str) -> str:
    """The shell fills in a variable that an imported file left unset, and nothing else."""
    pieces = UNSET.split(word)
    pieces[::2] = [shlex.quote(text) if text else "" for text in pieces[::2]]
    pieces[1::2] = [f'"${{{name}}}"' for name in pieces[1::2]]
    return "".join(pieces) or "''"


def _flag(key: str, value: Any, name: str) -> Lines:
    if isinstance(value, bool):
        as_named = value is not (BY_KEY[key].read is values.negated)
        return [[name if as_named else lookup.opposite(name)]]
    if key == "logit_bias":
        return [[name, token + ("-inf" if x is False else f"{x:+}")] for token, x in value.items()]
    if isinstance(value, Mapping):
        return [[name, json.dumps(dict(value))]]
    write = _size if key in ("vram", "ram") else _plain
    text = ",".join(map(write, value if isinstance(value, tuple) else [value]))
    return [[f"{name}={text}"] if lookup.is_flag(text) else [name, text]]


def _plain(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _size(size: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("B", 1))
    return next(f"{size // unit}{name}" for name, unit in units if size % unit == 0)
