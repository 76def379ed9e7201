"""What the readers of launch files hand on."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

_FLAG = re.compile(r"[-\u2010-\u2015\u2212]{1,2}[A-Za-z]")

UNSET = re.compile("\ue000([A-Za-z0-9_]+)\ue001")
"""Marks where a variable was used that the file does not set. Text has no such characters."""


class Evidence(IntEnum):
    """Why some words are taken for a server's. Only a file's best kind counts."""

    PROGRAM = 0  # they start it
    MENTION = 1  # they follow its name in a sentence, or in some other program's arguments
    FLAGS = 2  # they look like its flags
    VARIABLES = 3  # there are none, only LLAMA_ARG_*


@dataclass
class Statement:
    """One command of a script, with its variables filled in."""

    words: list[str]
    line: int = 1
    environ: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    continued: bool = False  # it spans lines


@dataclass
class Launch:
    """One way to start a model server that a file holds."""

    name: str  # a service, a preset or a line
    words: list[str] = field(default_factory=list)  # those after the program's name
    environ: dict[str, str] = field(default_factory=dict)
    keys: list[tuple[str, str]] = field(default_factory=list)  # in place of words
    defaults: list[tuple[str, str]] = field(default_factory=list)  # keys that all presets share
    server: str = "llama.cpp"  # or vllm, or pintpot
    evidence: Evidence = Evidence.PROGRAM
    mounts: dict[str, str] = field(default_factory=dict)  # a container's paths, to its host's
    notes: list[str] = field(default_factory=list)


def unset(name: str) -> str:
    return f"\ue000{name}\ue001"


def unset_note(name: str) -> str:
    return f"{name} is not set in the file, so it counts as empty."


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def is_for_server(variable: str) -> bool:
    others = ("CUDA_VISIBLE_DEVICES", "PINTPOT_CONFIG", "VLLM_API_KEY")
    return variable.startswith("LLAMA_") or variable in others
