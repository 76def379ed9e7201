"""Questions and tables, for the commands that manage models."""

import sys
from collections.abc import Sequence

from pintpot.cli.streams import notice, output


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> str:
    notice(f"{question} ", end="")
    return sys.stdin.readline().strip()


def confirm(question: str) -> bool:
    return ask(f"{question} [y/N]").lower() in ("y", "yes")


def file_size(size: int) -> str:
    """In powers of ten, as the hub gives them."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{-(-size // 10**6)} MB"


def print_table(*rows: Sequence[str]) -> None:
    """Never wrapped or cut, so that a name can be copied and `awk` can read it."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        output("   ".join(map(str.ljust, row, widths)).rstrip() + "\n")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
