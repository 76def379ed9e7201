"""Runs `pintpot` as a user does, in a process of its own."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def command(*args: object) -> list[str]:
    return [sys.executable, "-m", "pintpot", *map(str, args)]


def pintpot(*args: object, stdin: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command(*args), input=stdin, capture_output=True, text=True, timeout=300, **options
    )


@contextmanager
def served(
    *args: object, python: object = sys.executable, **options: Any
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """`pintpot serve` on a free port: its URL, and its process, with what it has `said` so far.

    It keeps nothing on disk, unless it is given a folder or a PINTPOT_CACHE of its own.
    """
    own = options.get("env", {}).get("PINTPOT_CACHE") != os.environ.get("PINTPOT_CACHE")
    if not ("env" in options and own) and not {"--slot-save-path", "--cache-disk"} & {*args}:
        args = (*args, "--cache-disk", 0)
    line = [str(python), *command("serve", "--port", 0, *args)[1:]]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            said = ""
            while not (address := re.search(r"https?://127\.0\.0\.1:\d+", said)):
                more = process.stderr.readline()
                assert more, f"the server ended, saying: {said}"
                said += more
            process.said = said
            yield address[0], process
        finally:
            process.kill()
