"""The command of a container: from `docker run`, a Dockerfile, compose or Kubernetes."""

import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from itertools import islice
from typing import Any

from pintpot.migrate.launch.command import UNSET, Command
from pintpot.migrate.launch.lexer import directives
from pintpot.migrate.launch.shell import split
from pintpot.migrate.launch.variables import Scope
from pintpot.options.lookup import LONG_DASHES, is_flag

# Every other option of `docker run` takes a value.
_SWITCH = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|rmi|no-hosts)"
)
_SERVER_FLAG = re.compile(r"(--(model|hf-repo|host|port|ctx-size)|-hf|-ngl)[ =]|-m \D")
_WORD_LIST = re.compile(r'\[\s*+(?:"(?:[^"\\]|\\.)*+"\s*+,?\s*+)*+\]')
# For each key of a service: the option of `docker run`, and how its long form is written there.
_SERVICE_KEYS = {
    "env": ("-e", "{name}={value}"),
    "environment": ("-e", "{name}={value}"),
    "volumes": ("-v", "{source}:{target}"),
    "ports": ("-p", ""),
    "env_file": ("--env-file", "{path}"),
}


def apply_option(container: Command, option: str, value: str) -> None:
    """An option of `docker run`. Every other way to describe a container is read as these."""
    if option in ("-e", "--env"):
        container.environ.update([value.partition("=")[::2]])
    elif option in ("-v", "--volume"):
        if paths := re.fullmatch(r"(.+?):(/[^:]*)(?::[\w,]+)?", value[:4096]):
            container.mounts[paths[2]] = paths[1]
    elif option == "--mount":
        given = dict(part.partition("=")[::2] for part in value.split(","))
        target = given.get("target") or given.get("dst") or given.get("destination")
        apply_option(container, "-v", f"{given.get('source') or given.get('src', '')}:{target}")
    elif option in ("-p", "--publish"):
        *_, outside, inside = ["", *value.partition("/")[0].split(":")]
        if outside.isdigit() and outside != inside:
            container.notes.append(
                f"Docker publishes port {inside} as {outside}. Outside it, clients keep their "
                f"address with --port {outside}."
            )
    elif option == "--entrypoint":
        container.words = [value] if value else []
    elif option == "--env-file":
        container.notes.append(f"The variables in {value} are missing: import reads one file.")


def read_run(words: list[str]) -> Command:
    """`words` are those after `docker run`."""
    container, queue = Command(), deque(words)
    while queue and (is_flag(queue[0]) or UNSET.fullmatch(queue[0])):
        if not is_flag(queue[0]) and _SERVER_FLAG.match(" ".join(islice(queue, 1, 3))):
            break  # this unset variable is the image, and not more options
        word = re.sub(rf"^[{LONG_DASHES}]+(?=\w\w)", "--", queue.popleft())
        word = re.sub(rf"^[{LONG_DASHES}]", "-", word)
        word = re.sub(r"^-[dit]+(?=[evp]$)", "-", word)  # -dp 80:80
        name, equals, value = word.partition("=")
        if _SWITCH.fullmatch(name) or UNSET.fullmatch(word):
            continue
        if joined := re.fullmatch(r"(-[A-Za-z])([^=].*)", word):
            name, value = joined.groups()
        elif not equals:
            value = queue.popleft() if queue else ""
        apply_option(container, name, value)
    container.image = queue.popleft() if queue else ""
    container.words += queue
    return container


def read_service(name: str, service: dict[Any, Any], scope: Scope) -> Command:
    """A compose service, or a Kubernetes container."""

    def text(value: object) -> str:
        return scope.expand(value) if isinstance(value, str) else ""

    container = Command(name, image=text(service.get("image")))
    for value in map(service.get, ("entrypoint", "command", "args")):
        container.words += map(text, value) if isinstance(value, list) else split(text(value))
    for key, (option, long_form) in _SERVICE_KEYS.items():
        items = service.get(key) or []
        if isinstance(items, dict) and option == "-e":
            items = [{"name": variable, "value": value} for variable, value in items.items()]
        for item in items if isinstance(items, list) else [items]:
            if isinstance(item, dict):
                fields = defaultdict(str, {k: x for k, x in item.items() if isinstance(x, str)})
                item = long_form.format_map(fields)
            apply_option(container, option, text(item))
    container.notes += scope.take_notes()
    return container


def read_dockerfile(text: str, scope: Scope) -> Command:
    container = Command(image="")
    program: dict[str, list[str]] = {"ENTRYPOINT": [], "CMD": []}
    for _, line, notes in directives(text):
        directive, value = [*line.split(maxsplit=1), "", ""][:2]
        if directive == "FROM":
            container.image = scope.expand(value)
        elif directive in ("ENV", "ARG"):
            words = split(scope.expand(value))
            if words and "=" not in words[0]:  # the older form: ENV NAME VALUE
                words = [f"{words[0]}={' '.join(words[1:])}"]
            for name, given in (word.partition("=")[::2] for word in words):
                scope.set(name, [given])
                container.environ |= {name: given} if directive == "ENV" else {}
        elif directive in program:
            program[directive] = _exec_or_shell_form(value, scope)
            container.notes += notes
    container.words = program["ENTRYPOINT"] + program["CMD"]
    container.notes += scope.take_notes()
    return container


def _exec_or_shell_form(value: str, scope: Scope) -> list[str]:
    with suppress(ValueError):
        if _WORD_LIST.fullmatch(value):
            return list(json.loads(value))
    return split(scope.expand(value))
