"""The values that an option may have. Python callers can pass anything, so types are checked too.

A check returns the end of a sentence that starts with the flag's name, or None if all is well.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

Check = Callable[[Any], str | None]

MAX_GPUS = 16


def one_of(*choices: str) -> Check:
    return lambda x: None if x in choices else f"must be one of {', '.join(choices)}, not {x!r}"


def whole(least: int, most: int) -> Check:
    def check(value: object) -> str | None:
        if not isinstance(value, int):
            return f"must be a whole number, not {value!r}"
        return number(least, most, "d")(value)

    return check


def number(least: float, most: float, style: str = "g") -> Check:
    problem = f"must be between {least:{style}} and {most:{style}}"
    return lambda x: None if _is_between(x, least, most) else f"{problem}, not {x!r}"


def fraction(value: object) -> str | None:
    is_valid = _is_between(value, math.ulp(0), 1)
    return None if is_valid else f"must be above 0 and at most 1, not {value}"


def memory(value: object, least: int = 1) -> str | None:
    if isinstance(value, int) and not least <= value <= 2**50:
        return f"must be a memory's size, such as 24GiB, not {value:,} bytes"
    return whole(least, 2**50)(value)


def per_gpu(values: object) -> str | None:
    if isinstance(values, list | tuple) and 1 <= len(values) <= MAX_GPUS:
        return None
    return f"takes a list of 1 to {MAX_GPUS} values, one for each GPU, not {values!r:.60}"


def memories(sizes: Any) -> str | None:
    return per_gpu(sizes) or next(filter(None, (memory(size, 0) for size in sizes)), None)


def shares(split: Any) -> str | None:
    if problem := per_gpu(split):
        return problem
    if all(_is_between(share, 0, 1e12) for share in split) and any(split):
        return None
    return (
        "takes each GPU's share, such as 3,2. None may be negative, and one must be above 0, so "
        f"{','.join(map(str, split))} will not do"
    )


def hosts(names: object) -> str | None:
    if isinstance(names, list | tuple) and not any("/" in str(name) for name in names):
        return None
    return f"takes a list of host names, such as images.example.com, not {names!r:.60}"


def _is_between(value: Any, least: float, most: float) -> bool:
    is_number = isinstance(value, Real)
    return is_number and bool(least <= value <= most)
