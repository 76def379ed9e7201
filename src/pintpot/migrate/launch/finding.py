"""Tells what kind of file some text is, and finds the servers that it starts."""

import re
from collections.abc import Callable
from pathlib import PurePath

from pintpot.errors import SettingsError
from pintpot.migrate.launch import (
    batch,
    blocks,
    commands,
    images,
    powershell,
    presets,
    shell,
    systemd,
    yaml_files,
)
from pintpot.migrate.launch.documents import tidy
from pintpot.migrate.launch.lexer import split
from pintpot.migrate.launch.limits import MAX_COMMANDS, MAX_WORDS, LimitError
from pintpot.migrate.launch.records import Evidence, Launch, is_flag
from pintpot.migrate.launch.scope import Budget, Scope

_FENCE = re.compile(
    r"(?im)^[ \t]{0,8}(?:```|~~~)[`~]{0,3}(?:[a-z]{1,12}[ \t]*$)?|```[ \t]*$|\[/?code\]"
)
_INLINE = re.compile(r"(?<![^ (\n])`{1,3}([^`\s][^`]{0,4000})(?<!\s)`")
_QUOTED_POST = re.compile(r"(?m)^ {0,8}(?:> ?){1,8}")
_UNIT = re.compile(r"(?m)^[ \t]*ExecStart[ \t]*=")
_SURELY_YAML = re.compile(r"(?m)^(services|models|apiVersion):")
_PERHAPS_YAML = re.compile(
    r"(?m)^[ \t]*(command|cmd|args|image|environment):|^[ \t]*(- +[\"']?|\[ *[\"'])--?[a-z]"
)
_POWERSHELL = re.compile(
    r"(?im)[ \t]`[ \t]*$|^[ \t]*(\$[\w:]+[ \t]*\+?=|& +[\"'$.]|Start-Process|PS [A-Z]:\\|param ?\()"
)
_BATCH = re.compile(r"(?im)\^[ \t]*$|^[ \t]*(@echo|set +\"?\w+=|rem |::)|%(~dp0|[A-Z_]\w+%)")
_SHELL = re.compile(r"(?m)\A\s*#!.*\b(ba|z|da)?sh\b|^[ \t]*export \w+=")
_SUFFIXES = {".ps1": "powershell", ".bat": "batch", ".cmd": "batch", ".sh": "shell"}


def find_launches(
    text: str,
    file_name: str = "",
    is_known: Callable[[str], bool] = is_flag,
    marks_unset: bool = False,
) -> list[Launch]:
    """In the file's order. Raises SettingsError if it is broken, or past a limit.

    Flags with no program count only if `is_known` takes one of them for a server's.
    """
    if "\0" in text:
        raise SettingsError("It is not text. Give the script or file that starts the server.")
    text, budget = tidy(text), Budget(marks_unset)
    quoted = [line.lstrip("> ") for line in text.split("\n") if line.lstrip().startswith(">")]
    if any(_is_command(line) or is_flag(line) for line in quoted) and not _SHELL.match(text):
        text = _QUOTED_POST.sub("", text)

    def read(start: int, end: int, suffix: str = "") -> list[Launch]:
        part = "\n" * text.count("\n", 0, start) + _FENCE.sub(" ", text[start:end]) + "\n"
        budget.spend(len(part))  # its lines keep their numbers
        return [
            launch
            for launch in _read(part, suffix, budget)
            if launch.evidence != Evidence.FLAGS or any(map(is_known, launch.words))
        ]

    fenced = [read(*part) for part in _fenced(text)[:MAX_COMMANDS]]
    found = blocks.joined(fenced)
    if not _starts_a_program(found):
        found = blocks.with_prose(found, read(0, len(text), PurePath(file_name).suffix.lower()))
    if not _starts_a_program(found):
        inline = [launch for part in _inline(text)[:MAX_COMMANDS] for launch in read(*part)]
        found = blocks.with_prose(found, inline)
    best = min((launch.evidence for launch in found), default=None)
    found = [launch for launch in found if launch.evidence == best]
    if len(found) > MAX_COMMANDS:
        raise LimitError(f"It holds more than {MAX_COMMANDS} commands, which is the limit.")
    for launch in found:
        if len(launch.words + launch.keys + launch.defaults) + len(launch.environ) > MAX_WORDS:
            raise LimitError(f"Its command has more than {MAX_WORDS} words, which is the limit.")
    return found


def _starts_a_program(found: list[Launch]) -> bool:
    return any(launch.evidence == Evidence.PROGRAM for launch in found)


def _is_command(line: str) -> bool:
    return bool(commands.MENTION.search(line) and re.search(r"\s[-\\\u2013\u2014]", line))


def _fenced(text: str) -> list[tuple[int, int]]:
    """Where a post's blocks of code are."""
    fences = list(_FENCE.finditer(text))
    return [(a.end(), b.start()) for a, b in zip(fences[::2], fences[1::2], strict=False)]


def _inline(text: str) -> list[tuple[int, int]]:
    """Where its sentences quote a command, or some flags."""
    return [
        code.span(1)
        for code in _INLINE.finditer(text)
        if (_is_command(code[1]) or code[1].startswith("-")) and " " in code[1]
    ]


def _read(text: str, suffix: str, budget: Budget) -> list[Launch]:
    found: list[Launch] = []
    if _UNIT.search(text):
        found = systemd.launches(text, budget)
    elif images.QUADLET.search(text):
        found = images.in_quadlet(text, budget)
    elif images.DOCKERFILE.search(text) and suffix not in _SUFFIXES and not _SHELL.match(text):
        found = images.in_dockerfile(text, budget)
    elif suffix not in _SUFFIXES and not _SHELL.match(text):
        surely = suffix in (".yml", ".yaml") or _SURELY_YAML.search(text)
        if surely or _PERHAPS_YAML.search(text):
            try:
                found = yaml_files.launches(text, budget)
            except SettingsError as error:
                if surely or isinstance(error, LimitError):
                    raise
            if surely:
                return found or presets.in_flat_file(text, yaml=True)
        if not found and presets.SECTION.search(text):
            found = presets.in_flat_file(text, yaml=False) or presets.in_ini(text)
    return (
        found
        or _in_script(text, suffix, budget)
        or presets.in_flat_file(text, yaml=False)
        or presets.in_flat_file(text, yaml=True)
        or presets.in_ini(text)
    )


def _in_script(text: str, suffix: str, budget: Budget) -> list[Launch]:
    signs = (("shell", _SHELL), ("powershell", _POWERSHELL), ("batch", _BATCH))
    kind = _SUFFIXES.get(suffix) or next((k for k, sign in signs if sign.search(text)), "shell")
    read, mark = {
        "shell": (shell.statements, "backslash"),
        "powershell": (powershell.statements, "backtick"),
        "batch": (batch.statements, "^"),
    }[kind]
    scope = Scope(budget, any_case=kind != "shell")
    found = commands.in_script(read(text, scope), budget, mark)
    if not found and commands.has_variables(scope.environ()):
        return [Launch("the file", environ=scope.environ(), evidence=Evidence.VARIABLES)]
    return found or _in_variables(scope)


def _in_variables(scope: Scope) -> list[Launch]:
    """Flags that are kept for a command that is not shown, as in ARGS=(-m model.gguf)."""
    return [
        Launch(name, words if words[1:] else split(words[0]), evidence=Evidence.FLAGS)
        for name, words in scope.values().items()
        if words and is_flag(words[0].lstrip())
    ]
