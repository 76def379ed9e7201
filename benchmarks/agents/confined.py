"""Runs a Python file that a model may have written. It can compute, print, and import its folder.

This guards against a model's accidents. It is no sandbox for code that is written to escape.
"""

import os
import resource
import sys
from pathlib import Path
from typing import Any

_HARMLESS = ("import", "exec", "compile", "marshal.", "object.", "builtins.id", "sys._getframe")
_READS = ("open", "os.listdir", "os.scandir")


def main(name: str) -> None:
    folder = Path.cwd()
    roots = [folder, Path(os.__file__).resolve().parent]

    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _READS and isinstance(arguments[0], str):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if not writes and any(map(Path(arguments[0]).resolve().is_relative_to, roots)):
                return
        if not event.startswith(_HARMLESS):
            raise PermissionError(f"{event} is not allowed here")

    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    sys.path.insert(0, str(folder))
    sys.addaudithook(guard)
    try:
        exec(compile(Path(name).read_text("utf-8"), name, "exec"), {"__name__": "__main__"})
    except Exception as error:  # a traceback would name the folder, which differs from run to run
        print(f"Failed: {type(error).__name__} {error}".replace(f"{folder}/", ""))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "")
