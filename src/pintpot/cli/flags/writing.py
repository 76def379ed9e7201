"""From settings back to the flags that give them."""

import json
from collections.abc import Mapping
from typing import Any

from pintpot.cli.flags import lookup, values
from pintpot.cli.flags.table import BY_KEY, OWN

_ORDER = list(dict.fromkeys([*(flag.key for flag in OWN), *BY_KEY]))


def flags_for(settings: Mapping[str, Any]) -> list[list[str]]:
    """Each flag with its value, in the table's order."""
    return [words for key in _ORDER if key in settings for words in _flag(key, settings[key])]


def option(name: str, text: str) -> list[str]:
    return [f"{name}={text}"] if lookup.looks_like_flag(text) else [name, text]


def _flag(key: str, value: Any) -> list[list[str]]:
    flag = BY_KEY[key]
    name = flag.long_name
    if isinstance(value, bool):
        as_named = value is not (flag.read is values.negated)
        other = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
        return [[name if as_named else other]]
    if key == "logit_bias":
        return [[name, token + ("-inf" if x is False else f"{x:+}")] for token, x in value.items()]
    if isinstance(value, Mapping):
        return [[name, json.dumps(dict(value))]]
    write = _size if key in ("vram", "ram") else _plain
    return [option(name, ",".join(map(write, value if isinstance(value, tuple) else [value])))]


def _plain(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _size(size: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("B", 1))
    return next(f"{size // unit}{name}" for name, unit in units if size % unit == 0)
