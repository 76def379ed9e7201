"""What every reader of launch files produces."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

UNSET = re.compile("\ue000([A-Za-z0-9_]+)\ue001")
"""The placeholder for a variable that the file does not set. Normalized text cannot contain it."""
UNSET_NOTE = " is not set in the file, so it counts as empty."


class Confidence(IntEnum):
    """How sure it is that a command starts a server. Only a file's surest commands count."""

    VARIABLES = 0  # there is no command, only LLAMA_ARG_*
    FLAGS = 1  # the words look like a server's flags
    MENTION = 2  # they follow its name in a sentence, or in another program's arguments
    PROGRAM = 3  # they run it


@dataclass
class Command:
    """One command of a file, with its variables filled in."""

    name: str = "the file"  # or a service, a preset or a line
    words: list[str] = field(default_factory=list)  # once `server` is known, those after its name
    environ: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_multiline: bool = False
    image: str | None = None  # if it runs in a container; empty if the image is not named
    mounts: dict[str, str] = field(default_factory=dict)  # the container's paths, to the host's
    keys: list[tuple[str, str]] = field(default_factory=list)  # a preset has these, and no words
    defaults: list[tuple[str, str]] = field(default_factory=list)  # keys that all presets share
    server: str = "llama.cpp"  # or vllm, or pintpot
    confidence: Confidence = Confidence.PROGRAM
