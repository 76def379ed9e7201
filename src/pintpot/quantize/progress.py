"""Progress on standard error: a bar in a terminal, and a line for each tenth in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount that is done."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        before, done = 10 * done // total, done + amount
        if (tenths := 10 * done // total) > before:
            print(f"{title}: {10 * tenths}%", file=sys.stderr, flush=True)

    yield advance
