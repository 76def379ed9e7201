"""A systemd unit's ExecStart with its Environment filled in, or Podman's [Container] section."""

import re
from dataclasses import replace

from pintpot.migrate.launch.command import Command
from pintpot.migrate.launch.docker import apply_option
from pintpot.migrate.launch.lexer import directives
from pintpot.migrate.launch.variables import Scope

_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\\.|\S)+""")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|(\\.|.)""")
_ESCAPE = re.compile(r"""\\(?:([\\"' ])|([nts])|u([0-9a-cA-CefEF][0-9a-fA-F]{3}))|%([%h])""")
_DOCKER_OPTIONS = {"EnvironmentFile": "--env-file", "PublishPort": "-p", "Volume": "-v"}


def read_unit(text: str, scope: Scope) -> list[Command]:
    unit, starts = Command(), list[Command]()
    container: dict[str, list[str]] = {"Image": [], "Entrypoint": [], "Exec": []}
    for number, line, notes in directives(text):
        key, _, value = map(str.strip, line.partition("="))
        if key == "Environment":
            unit.environ |= dict(word.partition("=")[::2] for word in _split(value))
        elif key in _DOCKER_OPTIONS:
            plain = " ".join(_split(value)) if key == "Volume" else value
            apply_option(unit, _DOCKER_OPTIONS[key], plain)
        elif key == "ExecStart":  # an empty one, in an override, clears those before it
            start = Command(f"line {number}", _split(value.lstrip("-@+!:")), notes=notes)
            starts = [*starts[-8:], start] if value else []
        elif key in container:
            container[key] = _split(value)
            unit.notes += notes
    if not starts and "[Container]" in text:
        words = container["Entrypoint"] + container["Exec"]
        return [replace(unit, words=words, image=" ".join(container["Image"]))]
    for name, value in unit.environ.items():
        scope.set(name, [value])
    for start in starts:
        start.words = [field for word in start.words for field in _expand(word, scope)]
        start.environ, start.notes = unit.environ, start.notes + scope.take_notes() + unit.notes
    return starts


def _split(line: str) -> list[str]:
    def character(escape: re.Match[str]) -> str:
        itself, letter, code, specifier = escape.groups()
        named = {"n": "\n", "t": "\t", "s": " ", "%": "%", "h": "~"}
        return itself or (code and chr(int(code, 16))) or named[letter or specifier]

    words = (word.removeprefix("\\ ") for word in _WORD.findall(line))  # a former line break
    return [_ESCAPE.sub(character, _QUOTED.sub(r"\1\2\3", word)) for word in words]


def _expand(word: str, scope: Scope) -> list[str]:
    """`$NAME` alone is split into words, and `${NAME}` never is."""
    if re.fullmatch(r"\$\w+", word):
        return _split(scope.text(word[1:]))
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda x: scope.text(x[1]) if x[1] else "$", word)]
