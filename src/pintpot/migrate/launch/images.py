"""Containers that are described a directive to a line: Dockerfiles, and Podman's systemd units."""

import json
import re

from pintpot.migrate.launch import commands
from pintpot.migrate.launch.containers import Container
from pintpot.migrate.launch.lexer import split
from pintpot.migrate.launch.records import Launch
from pintpot.migrate.launch.scope import Budget, Scope
from pintpot.migrate.launch.systemd import logical_lines, split_words

DOCKERFILE = re.compile(r"(?m)^(?:CMD|ENTRYPOINT)[ \t]")
QUADLET = re.compile(r"(?m)^[ \t]*\[Container\]")

_WORD_LIST = re.compile(r'\[\s*+(?:"(?:[^"\\]|\\.)*+"\s*+,?\s*+)*+\]')


def in_dockerfile(text: str, budget: Budget) -> list[Launch]:
    container, scope = Container(), Scope(budget)
    program: dict[str, list[str]] = {"ENTRYPOINT": [], "CMD": []}
    for _, line, notes in logical_lines(text):
        directive, *rest = line.split(maxsplit=1) or [""]
        value = "".join(rest)
        if directive == "FROM":
            container.image = scope.expand(value)
        elif directive in ("ENV", "ARG"):
            words = split(scope.expand(value))
            if words and "=" not in words[0]:  # the older form: ENV NAME VALUE
                words = [f"{words[0]}={' '.join(words[1:])}"]
            for name, _, given in (word.partition("=") for word in words):
                scope.set(name, [given])
                container.environ |= {name: given} if directive == "ENV" else {}
        elif directive in program:
            program[directive] = _command(value, scope)
            container.notes += notes
    container.words = program["ENTRYPOINT"] + program["CMD"]
    container.notes += scope.take_notes()
    return commands.in_container(container, budget)


def in_quadlet(text: str, budget: Budget) -> list[Launch]:
    container = Container()
    program: dict[str, list[str]] = {"Entrypoint": [], "Exec": []}
    for _, line, notes in logical_lines(text):
        key, _, value = (part.strip() for part in line.partition("="))
        if key == "Image":
            container.image = value
        elif key == "Environment":
            container.environ |= dict(word.partition("=")[::2] for word in split_words(value))
        elif key == "EnvironmentFile":
            container.read_elsewhere(value)
        elif key == "Volume":
            container.mount(" ".join(split_words(value)))
        elif key == "PublishPort":
            container.publish(value)
        elif key in program:
            program[key] = list(split_words(value))
            container.notes += notes
    container.words = program["Entrypoint"] + program["Exec"]
    return commands.in_container(container, budget)


def _command(value: str, scope: Scope) -> list[str]:
    """As in Docker, whatever is not a JSON list of words is for the shell."""
    try:
        if _WORD_LIST.fullmatch(value):
            return list(json.loads(value))
    except ValueError:
        pass
    return split(scope.expand(value))
