"""Recognizes the commands that start a model server, under any wrapper or container."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile, pairwise

from pintpot.migrate.launch import docker
from pintpot.migrate.launch.command import UNSET, Command, Confidence
from pintpot.migrate.launch.lexer import rejoined_note
from pintpot.migrate.launch.limits import ExpansionLimit, check_nesting
from pintpot.migrate.launch.shell import ShellScript
from pintpot.migrate.launch.variables import Scope
from pintpot.options.lookup import LONG_DASHES, is_flag

MENTION = re.compile(r"(?i)llama[-_ ](server|cli|completion|serve)|vllm[ .](serve|entry)|pintpot ")

_LLAMA = re.compile(r"(ik[-_])?llama[-_](server|cli|completion)(-\w{1,20}){0,4}")
_SUBCOMMANDS = {"vllm": ("serve",), "pintpot": ("serve", "run", "plan"), "llama": ("serve", "cli")}
_IMAGES = {"vllm": "vllm", "pintpot": "pintpot", r"(?<!o)llama(?!-?swap|.?index)": "llama.cpp"}
_SERVER_FLAG = re.compile(
    rf"[-{LONG_DASHES}]+(hf|hf-repo|ctx-size|ngl|n-gpu-layers|n-cpu-moe|ncmoe|ctk|cache-type-k"
    r"|max-model-len)(=.*)?"
)
MODEL_FLAG = re.compile(rf"[-{LONG_DASHES}]+(m|model|hf)(=.*)?")
_PLAIN_VALUE = re.compile(r"-?[0-9][0-9.,]*|.*\.gguf|on|off|b?f16|i?q[0-9]_\w+|turbo[0-9]")
_FULL_STOP = re.compile(r"(?:(?<=[0-9])|(?<=\.gguf))[.,!]$")
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_WRAPPERS = re.compile(
    r"&|\.|exec|eval|env|sudo|doas|nohup|setsid|time|timeout|nice|ionice|chrt|taskset|numactl|stdbuf"
    r"|screen|tmux|ssh|(ba|z|da)?sh|cmd|start|call|wsl|uvx?|python[\d.]*|conda|docker|podman|if"
)
_NOT_LAUNCHERS = re.compile(
    r"echo|printf|write-\w+|title|logger|p?kill(all)?|pgrep|taskkill|tasklist|grep|which|where|type"
    r"|command|ls|cd|cp|mv|rm|ln|cat|chmod|test|\[+|c?make|git|curl|wget|hf|huggingface-cli|pip3?"
    r"|(system|journal)ctl|(get|stop)-process|llama-(bench|quantize|perplexity|imatrix|gguf.*)"
)


def find(commands: Iterable[Command], limit: ExpansionLimit, depth: int = 0) -> list[Command]:
    """Those that start a server, each with only the words that follow the server's name."""
    check_nesting(depth)
    found = []
    for command in commands:
        search = _in_command if command.image is None else _in_container
        found += search(command, limit, depth)
    return found


def rejoin(commands: Iterable[Command], continuation: str = "backslash") -> Iterator[Command]:
    """Gives a server's command back the lines of flags that a lost `continuation` cut from it."""
    last, takes_flags, lacks_image = None, False, False
    for command in commands:
        if not (words := list(dropwhile(UNSET.fullmatch, command.words))):
            continue
        is_wrapped = last and is_flag(last.words[-1]) and _PLAIN_VALUE.fullmatch(words[0])
        if last and (lacks_image or (takes_flags and (is_flag(words[0]) or is_wrapped))):
            if last.is_multiline or not is_flag(last.words[0]):
                last.notes.append(rejoined_note(command.name, words[0], continuation))
            last.words += words
            last.notes += command.notes
        else:
            yield from [last] if last else []
            last = replace(command, words=words)
            takes_flags = not _NOT_LAUNCHERS.fullmatch(_program(words[0])) and (
                is_flag(words[0])
                or _after_docker_run(words) is not None
                or _has_server_flag(words)
                or any(_server_at(words, index) for index in range(len(words)))
            )
        start = _after_docker_run(last.words[:8]) if len(last.words) < 200 else None
        lacks_image = start is not None and not docker.read_run(last.words[start:]).image
    yield from [last] if last else []


def has_variables(environ: dict[str, str]) -> bool:
    return any(name.startswith("LLAMA_ARG_") for name in environ)


def _in_command(command: Command, limit: ExpansionLimit, depth: int) -> list[Command]:
    words = list(dropwhile(UNSET.fullmatch, command.words))
    if not words or _NOT_LAUNCHERS.fullmatch(program := _program(words[0])):
        return []
    if not _server_at(words, 0):
        if (start := _after_docker_run(words)) is not None:
            return _within(command, find([docker.read_run(words[start:])], limit, depth))
        for word in words:  # a script in quotes, as `sh -c` and tmux take
            if MENTION.search(word) and re.search(r"\s", word) and not _server_at([word], 0):
                limit.add(len(word) + len(command.environ))
                scope = Scope(limit)
                for name, value in command.environ.items():
                    scope.set(name, [value])
                inner = (x for x in ShellScript(word, scope) if word not in x.words)  # not itself
                if found := find(rejoin(inner), limit, depth + 1):
                    return _within(command, found)

    # In `screen -S llama-server ./llama-server -m x`, the last name before the model is the server.
    model = next((i for i, word in enumerate(words) if i > 1 and MODEL_FLAG.fullmatch(word)), 0)
    for index in [0, *range(model - 1, 0, -1), *range(max(model, 1), len(words))]:
        if named := _server_at(words, index):
            assigned = filter(None, map(_ASSIGNMENT.fullmatch, words[:index]))
            environ = command.environ | {match[1]: match[2] for match in assigned}
            launch = replace(command, words=words[index + named[1] :], environ=environ)
            launch.server = named[0]
            if _has_settings(launch):
                is_run = not index or _WRAPPERS.fullmatch(program)
                return [launch if is_run else _from_prose(launch, Confidence.MENTION)]
    if is_flag(words[0]) or _has_server_flag(words):
        flags = list(dropwhile(lambda word: not is_flag(word), words))
        return [_from_prose(replace(command, words=flags), Confidence.FLAGS)]
    return []


def _in_container(container: Command, limit: ExpansionLimit, depth: int) -> list[Command]:
    words, environ, image = container.words, container.environ, (container.image or "").lower()
    found = find([Command(words=words, environ=environ)], limit, depth + 1)
    if not found or found[0].confidence == Confidence.FLAGS:  # then the image names the program
        server = next((name for known, name in _IMAGES.items() if re.search(known, image)), None)
        if not (server or _has_server_flag(words) or has_variables(environ)):
            # With no image, the words may still be a server's flags.
            return [] if image else [replace(x, name=container.name) for x in found]
        if words and words[0] in ("--server", "-s", "--run", "serve", "server"):
            words = words[1:]
        elif found and server != "vllm":
            words = found[0].words
        found = [Command(words=words, environ=environ, server=server or "llama.cpp")]
        if not _has_settings(found[0]):
            return []
    found = [replace(x, confidence=Confidence.PROGRAM, mounts=container.mounts) for x in found]
    return _within(container, found)


def _within(outer: Command, found: list[Command]) -> list[Command]:
    return [replace(inner, name=outer.name, notes=outer.notes + inner.notes) for inner in found]


def _from_prose(command: Command, confidence: Confidence) -> Command:
    words = [_FULL_STOP.sub("", word) for word in command.words]
    return replace(command, words=words, confidence=confidence)


def _program(word: str) -> str:
    return re.sub(r"\.(exe|sh|bat)$|:$", "", re.split(r"[/\\]", UNSET.sub("", word))[-1].lower())


def _server_at(words: list[str], index: int) -> tuple[str, int] | None:
    """The server that starts there, and how many words name it."""
    if " -" in words[index] and " - " not in words[index]:
        return None  # a whole command in quotes
    program = _program(words[index])
    if _LLAMA.fullmatch(program):
        return "llama.cpp", 1
    if program.startswith("vllm.entrypoints."):
        return "vllm", 1
    if "".join(words[index + 1 : index + 2]) in _SUBCOMMANDS.get(program, ()):
        return "llama.cpp" if program == "llama" else program, 2
    return None


def _after_docker_run(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if _program(word) in ("docker", "podman", "nerdctl"):
            start = index + 1 + (words[index + 1 : index + 2] == ["container"])
            if words[start : start + 1] in (["run"], ["create"]):
                return start + 1
    return None


def _has_settings(launch: Command) -> bool:
    first = next(dropwhile(UNSET.fullmatch, launch.words), None)
    takes_model = launch.server != "llama.cpp"  # as its first word
    if first is None:
        return has_variables(launch.environ) or (takes_model and bool(launch.words))
    only_asks = first in ("-h", "--help", "--version", "--list-devices")
    return (takes_model or is_flag(first)) and not only_asks


def _has_server_flag(words: list[str]) -> bool:
    return any(
        _SERVER_FLAG.fullmatch(word)
        or (MODEL_FLAG.fullmatch(word) and (word + following).lower().endswith(".gguf"))
        for word, following in pairwise([*words, ""])
    )
