"""Types for argparse, which puts a function's name in the message for a value it refuses."""

import re
from collections.abc import Callable, Sequence


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    values = sorted({int(part) for part in text.split(",")})
    if values[0] < 0:
        raise ValueError(text)
    return values


def sizes(text: str) -> list[int]:
    return sorted({positive(part) for part in text.split(",")})


def gibibytes(text: str) -> int:
    """Bytes in "8GiB" or "7.5". A GPU sold as 8 GB has 8 GiB, so the two are one here."""
    if not (match := re.fullmatch(r"([\d.]+) ?(g|gb|gib)?", text.lower())):
        raise ValueError(text)
    return positive(str(int(float(match[1]) * 2**30)))


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if not set(text.split(",")) <= set(known):
            raise ValueError(text)
        return text.split(",")

    return names
