"""What `docker run`, a compose service or a Kubernetes container says about its program."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from pintpot.migrate.launch.lexer import split
from pintpot.migrate.launch.records import UNSET, is_flag
from pintpot.migrate.launch.scope import Scope

# Every other option of `docker run` takes a value.
_SWITCH = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|rmi|no-hosts)"
)
_VOLUME = re.compile(r"(.+?):(/[^:]*)(?::[\w,]+)?")


@dataclass
class Container:
    image: str = ""
    words: list[str] = field(default_factory=list)  # the entry point's, then the command's
    environ: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)  # its paths, to its host's
    notes: list[str] = field(default_factory=list)

    def mount(self, volume: str) -> None:
        if paths := _VOLUME.fullmatch(volume[:4096]):
            self.mounts[paths[2]] = paths[1]

    def publish(self, ports: str) -> None:
        parts = ports.partition("/")[0].split(":")
        if len(parts) > 1 and parts[-1] != parts[-2] and parts[-2].isdigit():
            self.notes.append(
                f"Docker publishes port {parts[-1]} as {parts[-2]}. Outside it, clients keep "
                f"their address with --port {parts[-2]}."
            )

    def read_elsewhere(self, file: str) -> None:
        self.notes.append(f"The variables in {file} are missing: import reads one file.")


def docker_run(words: list[str]) -> Container:
    """`words` are those after `run`."""
    container, queue = Container(), deque(words)
    while queue and (is_flag(queue[0]) or UNSET.fullmatch(queue[0])):
        word = re.sub(r"^[\u2010-\u2015\u2212]+(?=\w\w)", "--", queue.popleft())
        word = re.sub(r"^[\u2010-\u2015\u2212]", "-", word)
        word = re.sub(r"^-[dit]+(?=[evp]$)", "-", word)  # -dp 80:80
        name, equals, value = word.partition("=")
        if _SWITCH.fullmatch(name) or UNSET.fullmatch(word):
            continue
        if glued := re.fullmatch(r"(-[A-Za-z])([^=].*)", word):
            name, value = glued.groups()
        elif not equals:
            value = queue.popleft() if queue else ""
        if name in ("-e", "--env"):
            variable, _, text = value.partition("=")
            container.environ[variable] = text
        elif name in ("-v", "--volume"):
            container.mount(value)
        elif name == "--mount":
            given = dict(part.partition("=")[::2] for part in value.split(","))
            target = given.get("target") or given.get("dst") or given.get("destination")
            container.mount(f"{given.get('source') or given.get('src', '')}:{target}")
        elif name in ("-p", "--publish"):
            container.publish(value)
        elif name == "--entrypoint":
            container.words = [value] if value else []
        elif name == "--env-file":
            container.read_elsewhere(value)
    container.image = queue.popleft() if queue else ""
    container.words += queue
    return container


def service(entry: dict[Any, Any], scope: Scope) -> Container:
    def text(value: object) -> str:
        return scope.expand(value, doubled=True) if isinstance(value, str) else ""

    container = Container(text(entry.get("image")))
    for key in ("entrypoint", "command", "args"):
        if isinstance(value := entry.get(key), list):
            container.words += map(text, value)
        else:
            container.words += split(text(value))
    variables = entry.get("environment") or entry.get("env")
    if isinstance(variables, dict):
        variables = [{"name": name, "value": value} for name, value in variables.items()]
    for variable in _listed(variables):
        if isinstance(variable, dict):
            name, value = text(variable.get("name")), text(variable.get("value"))
        else:
            name, _, value = text(variable).partition("=")
        container.environ[name] = value
    for volume in _listed(entry.get("volumes")):
        if isinstance(volume, dict):
            container.mount(f"{text(volume.get('source'))}:{text(volume.get('target'))}")
        else:
            container.mount(text(volume))
    for ports in _listed(entry.get("ports")):
        container.publish(text(ports))
    for file in _listed(entry.get("env_file")):
        container.read_elsewhere(text(file.get("path") if isinstance(file, dict) else file))
    container.notes += scope.take_notes()
    return container


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
