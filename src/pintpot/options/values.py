"""Readers that turn a flag's text into its value."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from pintpot.core.text import straighten_quotes

ALL_LAYERS = 999
"""For --n-gpu-layers and --n-cpu-moe: more than any model has."""

ON = ("1", "on", "true", "yes", "enabled")
OFF = ("0", "off", "false", "no", "disabled")
MAX_DEPTH = 16

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) *(?:([kmgt])i?)?(b?)", re.IGNORECASE)


class WrongValueError(ValueError):
    """Its message is what the flag does take."""


class EmptyValueError(ValueError):
    """There is no value, and leaving the flag out would mean something else."""


def text(value: str) -> str:
    if "\0" in value:
        raise WrongValueError("text with no NUL in it")
    return value


def required(value: str) -> str:
    """For what must not vanish along with an unset shell variable, such as a key."""
    if not value.replace(",", "").strip():
        raise EmptyValueError
    return text(value)


def whole(value: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9][0-9_]{0,24}(?<!_)", value.strip()):
        raise WrongValueError("a whole number")
    return int(value.replace("_", ""))


def at_least(least: int) -> Callable[[str], int]:
    def read(value: str) -> int:
        if whole(value) < least:
            raise WrongValueError(f"{least} or more")
        return whole(value)

    return read


def number(value: str) -> float:
    try:
        if math.isfinite(float(value)):
            return float(value)
    except ValueError:
        pass
    raise WrongValueError("a number")


def tokens(value: str) -> int:
    """As in vLLM, 128k is 128,000 and 128K is 131,072."""
    if value.lower() == "auto":
        return 0
    if short := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", value):
        return round(float(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", value):  # as posts, and plans, write it
        value = value.replace(",", "")
    return whole(value)


def layers(value: str) -> int:
    named = {"auto": -1, "all": ALL_LAYERS, "-2": ALL_LAYERS}
    return named.get(value.lower()) or at_least(-1)(value)


def switch(value: str) -> bool:
    if value.lower() not in ON + OFF:
        raise WrongValueError("true or false")
    return value.lower() in ON


def negated(value: str) -> bool:
    return not switch(value)


def on_off_auto(value: str) -> str:
    if value.lower() in ON + OFF:
        return "on" if switch(value) else "off"
    if value.lower() not in ("auto", "-1"):
        raise WrongValueError("on, off or auto")
    return "auto"


def switch_or_auto(value: str) -> bool:
    return on_off_auto(value) != "off"


def one_of(*choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if value.lower() not in choices:
            raise WrongValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return value.lower()

    return read


def size(value: str, unit: int = 2**30) -> int:
    """Bytes. Memory is sold in powers of two, so 24GB is 24GiB. A bare number counts `unit`s."""
    if not (match := _SIZE.fullmatch(value.strip())):
        raise WrongValueError("a size such as 24GiB or 512MiB")
    amount, prefix, in_bytes = match.groups()
    if prefix:
        unit = 1024 ** ("kmgt".index(prefix.lower()) + 1)
    return round(float(amount) * (1 if in_bytes and not prefix else unit))


def memory(value: str) -> int:
    """A bare number is GiB, unless it is so large that it must have meant something else."""
    if value.strip().isdigit() and size(value) > 4096 * 2**30:
        raise WrongValueError("a size with its unit, such as 24GiB or 24576MiB")
    return size(value)


def memories(value: str) -> tuple[int, ...]:
    return tuple(memory(part) for part in value.split(","))


def mebibytes(value: str) -> int:
    return -1 if value in ("-1", "-2", "auto") else -(-size(value, unit=2**20) // 2**20)


def shares(value: str) -> tuple[float, ...]:
    try:
        parts = tuple(number(part) for part in re.split("[,/]", value.strip(", ")))
    except WrongValueError:
        parts = (-1,)
    if min(parts) < 0:
        raise WrongValueError("one share for each GPU, such as 3,2")
    return parts


def names(value: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in value.split(","))


def json_object(value: str) -> dict[str, Any]:
    if value.count("{") + value.count("[") <= 256:  # or the parser's own stack may not do
        for spelling in (value, straighten_quotes(value)):
            try:
                found = json.loads(spelling, parse_constant=number, parse_float=number)
            except ValueError:
                continue
            if isinstance(found, dict) and depth(found) <= MAX_DEPTH:
                return found
    raise WrongValueError(f'a JSON object such as {{"name": true}}, at most {MAX_DEPTH} deep')


def token_bias(value: str) -> dict[str, float | bool]:
    """False bans a token, as in a request."""
    biases: dict[str, float | bool] = {}
    for part in value.split(","):
        if not (match := re.fullmatch(r"([0-9]{1,9})([-+].+)", part.strip())):
            raise WrongValueError("a token id and a bias, such as 15043+1 or 15043-inf")
        biases[str(int(match[1]))] = False if match[2].lower() == "-inf" else number(match[2])
    return biases


def depth(value: object) -> int:
    """How deeply lists and dicts nest in it."""
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0
