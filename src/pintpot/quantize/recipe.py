"""Recipes: rules, in a TOML file, that give each matrix a type."""

import math
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pintpot.core.text import decode_text, reading, straighten_quotes
from pintpot.errors import SettingsError
from pintpot.quantize.encode import TYPES

VERSION = 1
MAX_BYTES = 1 << 20
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}


@dataclass(frozen=True)
class Rule:
    tensors: tuple[str, ...]  # shell patterns for a name without its "blk.N." and ".weight"
    type: str
    layers: tuple[tuple[float, float], ...] | None = None  # from and up to, as shares of the depth
    every: int = 1  # of each range, the last layer in every so many

    def covers(self, role: str, layer: int | None, depth: int) -> bool:
        if not any(fnmatchcase(role, pattern) for pattern in self.tensors):
            return False
        if self.layers is None:
            return True
        # The margin keeps 0.29 * 100 from falling short of 29.
        bounds = [[math.floor(share * depth + 1e-9) for share in ends] for ends in self.layers]
        return any(layer in range(low + self.every - 1, high, self.every) for low, high in bounds)


@dataclass(frozen=True)
class Recipe:
    name: str
    default: str
    rules: tuple[Rule, ...] = ()  # the first that covers a matrix decides
    path: Path | None = None  # of the user's file; None for a built-in recipe

    def rule_for(self, role: str, layer: int | None, depth: int) -> Rule | None:
        return next((rule for rule in self.rules if rule.covers(role, layer, depth)), None)


def find_recipe(name: str) -> Recipe:
    """A shipped recipe in any spelling, one type for every matrix, or the user's file."""
    for shipped, path in SHIPPED.items():
        if _normalised(shipped) == _normalised(name):
            return _read(path)
    if name.upper() in TYPES:
        return Recipe(name.upper(), name.upper())
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise SettingsError(
            f"There is no recipe {name!r}. Give one of {', '.join(SHIPPED)}, a type such as Q6_K, "
            "or the path of a TOML file."
        )
    return replace(_read(path), path=path)


def _normalised(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _read(path: Path) -> Recipe:
    try:
        with reading(path), path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ValueError("it is larger than the limit of 1 MiB")
            text = decode_text(data)
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            table = tomllib.loads(straighten_quotes(text))
        return _recipe(path.stem, table)
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f"{path} is not a usable recipe: {error}. For an example, see {SHIPPED['Q4_K_M']}."
        ) from None


def _recipe(name: str, table: dict[str, Any]) -> Recipe:
    if table.get("version") != VERSION:
        raise ValueError(f"this pintpot reads recipes that say version = {VERSION}")
    _only(table, ("version", "description", "default", "rule"))
    listed = table.get("rule", [])
    if not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
        raise ValueError("each rule must start with [[rule]]")
    rules = []
    for number, rule in enumerate(listed, 1):
        try:
            rules.append(_rule(rule))
        except ValueError as error:
            raise ValueError(f"in rule {number}, {error}") from None
    return Recipe(name, _type(table, "default"), tuple(rules))


def _rule(table: dict[str, Any]) -> Rule:
    _only(table, ("tensors", "type", "layers", "every"))
    tensors, layers, every = table.get("tensors"), table.get("layers"), table.get("every", 1)
    tensors = [tensors] if isinstance(tensors, str) else tensors
    if not (isinstance(tensors, list) and tensors and all(isinstance(t, str) for t in tensors)):
        raise ValueError('tensors must be a list of names, such as ["attn_v", "ffn_down*"]')
    if type(every) is not int or every < 1:
        raise ValueError("every must be a whole number from 1 up")
    if layers is None and every > 1:
        layers = [0, 1]
    if _is_range(layers):
        layers = [layers]
    if layers is not None and not (isinstance(layers, list) and all(map(_is_range, layers))):
        raise ValueError("layers must be ranges of fractions from 0 to 1, such as [[0, 0.125]]")
    ranges = None if layers is None else tuple((low, high) for low, high in layers)
    patterns = tuple(pattern.removesuffix(".weight") for pattern in tensors)
    return Rule(patterns, _type(table, "type"), ranges, every)


def _is_range(value: Any) -> bool:
    match value:
        case [int() | float() as low, int() | float() as high]:
            return 0 <= low < high <= 1
    return False


def _type(table: dict[str, Any], key: str) -> str:
    kind = str(table.get(key)).upper()
    if kind not in TYPES:
        raise ValueError(f"{key} must be one of {', '.join(TYPES)}")
    return kind


def _only(table: dict[str, Any], keys: Collection[str]) -> None:
    for key in table.keys() - set(keys):
        raise ValueError(f"the key {key[:40]!r} is not one of {', '.join(keys)}")
