"""The agent's tools, which reach only into one task's folder."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# The commands that a model may run, and their flags. There is no shell.
ALLOWED = {"ls": "al1", "cat": "n", "grep": "inrc", "wc": "lwc", "python": ""}
MOST_CHARACTERS = 4000
SECONDS = 10


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = (
    _tool("read_file", "Read a text file.", path="string"),
    _tool("write_file", "Create a file, or replace all of its text.", path="string", text="string"),
    _tool(
        "replace_line",
        "Replace one line of a file. Lines are counted from 1.",
        path="string",
        line="integer",
        text="string",
    ),
    _tool("run", f"Run one command: {', '.join(ALLOWED)}.", command="string"),
)


class Workspace:
    def __init__(self, folder: Path, files: Mapping[str, str]) -> None:
        self._folder = folder.resolve()
        for name, text in files.items():
            self.write_file(name, text)

    def call(self, name: str, arguments: Any) -> str:
        """A mistake is the tool's result, for the model to read."""
        if name not in (tool["name"] for tool in TOOLS):
            return f"Error: there is no tool {name}."
        tool: Callable[..., str] = getattr(self, name)
        try:
            return tool(**arguments)[:MOST_CHARACTERS]
        except OSError as error:
            return f"Error: {error.strerror}."  # with no path, which differs from run to run
        except (TypeError, ValueError, AttributeError) as error:
            return f"Error: {error}."

    def text(self, name: str) -> str:
        """Empty if there is no such file."""
        return self.read_file(name) if self._inside(name).is_file() else ""

    def read_file(self, path: str) -> str:
        return self._inside(path).read_text("utf-8")

    def write_file(self, path: str, text: str) -> str:
        self._inside(path).write_text(text, "utf-8")
        return f"Wrote {path}."

    def replace_line(self, path: str, line: int, text: str) -> str:
        lines = self.read_file(path).splitlines()
        if not 1 <= line <= len(lines):
            raise ValueError(f"{path} has {len(lines)} lines")
        lines[line - 1] = text.removesuffix("\n")
        self.write_file(path, "\n".join(lines) + "\n")
        return f"Replaced line {line} of {path}."

    def run(self, command: str) -> str:
        words = self.allowed(command)
        if words[0] == "python":
            words[:1] = (
                sys.executable,
                "-I",
                "-S",
                "-B",
                str(Path(__file__).with_name("confined.py")),
            )
        try:
            done = subprocess.run(
                words,
                cwd=self._folder,
                env={"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"Error: it ran for over {SECONDS} seconds."
        return done.stdout + done.stderr or "(no output)"

    def allowed(self, command: str) -> list[str]:
        """Its words. Raises ValueError unless it is on the list, and names nothing outside."""
        program, *rest = shlex.split(command) or [""]
        if program not in ALLOWED:
            raise ValueError(f"only these can be run: {', '.join(ALLOWED)}")
        for word in rest:
            if word.startswith("-") and not set(word[1:] or "-") <= set(ALLOWED[program]):
                raise ValueError(f"the flag {word} is not allowed")
            self._inside(word)
        return [program, *rest]

    def _inside(self, name: str) -> Path:
        if not (path := (self._folder / name).resolve()).is_relative_to(self._folder):
            raise ValueError(f"{name} is outside the project. Use a relative path")
        return path
