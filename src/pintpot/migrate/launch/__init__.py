"""Finds the servers that a launch file starts. Nothing here runs anything.

This module tells the kind of file, that kind's reader gives commands, and `servers` sifts them.
"""

import re
from pathlib import PurePath

from pintpot.errors import SettingsError
from pintpot.migrate.flags.table import TABLE
from pintpot.migrate.launch import docker, posts, presets, servers, shell, systemd, windows
from pintpot.migrate.launch.command import UNSET, Command, Confidence
from pintpot.migrate.launch.limits import MAX_COMMANDS, MAX_WORDS, ExpansionLimit, LimitError
from pintpot.migrate.launch.variables import Scope
from pintpot.migrate.launch.yaml_files import read_yaml
from pintpot.options.config_file import normalize_text
from pintpot.options.lookup import is_flag
from pintpot.options.parser import flag_name

_UNIT = re.compile(r"(?m)^[ \t]*(ExecStart[ \t]*=|\[Container\])")
_DOCKERFILE = re.compile(r"(?m)^(?:CMD|ENTRYPOINT)[ \t]")
_SURELY_YAML = re.compile(r"(?m)^(services|models|apiVersion):")
_PERHAPS_YAML = re.compile(
    r"(?m)^[ \t]*(command|cmd|args|image|environment):|^[ \t]*(- +[\"']?|\[ *[\"'])--?[a-z]"
)
_SHELL = re.compile(r"(?m)\A\s*#!.*\b(ba|z|da)?sh\b|^[ \t]*export \w+=")
_POWERSHELL = re.compile(
    r"(?im)[ \t]`[ \t]*$|^[ \t]*(\$[\w:]+[ \t]*\+?=|& +[\"'$.]|Start-Process|PS [A-Z]:\\|param ?\()"
)
_BATCH = re.compile(r"(?im)\^[ \t]*$|^[ \t]*(@echo|set +\"?\w+=|rem |::)|%(~dp0|[A-Z_]\w+%)")
_SCRIPTS = {".sh": _SHELL, ".ps1": _POWERSHELL, ".bat": _BATCH, ".cmd": _BATCH}


def find_launches(text: str, file_name: str = "") -> list[Command]:
    """In the file's order. Raises SettingsError if it is broken, or past a limit."""

    def read(part: str, suffix: str) -> list[Command]:
        """Flags with no program count only if one of them is a server's."""
        limit.add(len(part))
        return [
            command
            for command in _read(part, suffix, limit)
            if command.confidence != Confidence.FLAGS
            or any(TABLE.by_name(flag_name(word)) for word in command.words)
        ]

    if "\0" in text:
        raise SettingsError("It is not text. Give the script or file that starts the server.")
    text, limit = normalize_text(text), ExpansionLimit()
    text = text if _SHELL.match(text) else posts.unquote(text)
    found = posts.search(text, PurePath(file_name).suffix.lower(), read)
    best = max((command.confidence for command in found), default=None)
    found = [command for command in found if command.confidence == best]
    if len(found) > MAX_COMMANDS:
        raise LimitError(f"It holds more than {MAX_COMMANDS} commands, which is the limit.")
    if any(len([*x.words, *x.keys, *x.defaults, *x.environ]) > MAX_WORDS for x in found):
        raise LimitError(f"Its command has more than {MAX_WORDS} words, which is the limit.")
    return found


def _read(text: str, suffix: str, limit: ExpansionLimit) -> list[Command]:
    found: list[Command] = []
    is_script = suffix in _SCRIPTS or _SHELL.match(text)
    if _UNIT.search(text):
        found = servers.find(systemd.read_unit(text, Scope(limit)), limit)
    elif not is_script and _DOCKERFILE.search(text):
        found = servers.find([docker.read_dockerfile(text, Scope(limit))], limit)
    elif not is_script:
        is_yaml = suffix in (".yml", ".yaml") or _SURELY_YAML.search(text)
        if is_yaml or _PERHAPS_YAML.search(text):
            try:
                found = servers.find(read_yaml(text, limit), limit)
            except SettingsError as error:
                if is_yaml or isinstance(error, LimitError):
                    raise
        if is_yaml:
            return found or presets.read_config(text, yaml=True)
        if not found and presets.SECTION.search(text):
            found = presets.read_config(text, yaml=False) or presets.read_ini(text)
    return (
        found
        or _read_script(text, suffix, limit)
        or presets.read_config(text, yaml=False)
        or presets.read_config(text, yaml=True)
        or presets.read_ini(text)
    )


def _read_script(text: str, suffix: str, limit: ExpansionLimit) -> list[Command]:
    kind = _SCRIPTS.get(suffix) or next((x for x in _SCRIPTS.values() if x.search(text)), _SHELL)
    scope = Scope(limit, "shell" if kind is _SHELL else "windows")
    if kind is _POWERSHELL:
        commands = servers.rejoin(windows.PowerShellScript(text, scope), "backtick")
    elif kind is _BATCH:
        commands = servers.rejoin(windows.read_batch(text, scope), "^")
    else:
        commands = servers.rejoin(shell.ShellScript(text, scope))
    if found := servers.find(commands, limit):
        return found
    if servers.has_variables(environ := scope.environ()):
        return [Command(environ=environ, confidence=Confidence.VARIABLES)]
    return [  # flags kept for a command that is not shown, as in ARGS=(-m model.gguf)
        Command(name, words if words[1:] else shell.split(words[0]), confidence=Confidence.FLAGS)
        for name, words in scope.values.items()
        if is_flag(UNSET.sub("", " ".join(words)))
    ]
