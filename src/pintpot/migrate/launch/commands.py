"""Which of a script's commands start a model server, and with what words."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pintpot.migrate.launch import shell
from pintpot.migrate.launch.containers import Container, docker_run
from pintpot.migrate.launch.limits import check_nesting
from pintpot.migrate.launch.records import UNSET, Evidence, Launch, Statement, is_flag
from pintpot.migrate.launch.scope import Budget, Scope

MENTION = re.compile(r"(?i)llama[-_ ](server|cli|completion|serve)|vllm[ .](serve|entry)|pintpot ")

_LLAMA = re.compile(r"(ik[-_])?llama[-_](server|cli|completion)(-\w{1,20}){0,4}")
_SUBCOMMANDS = {"vllm": ("serve",), "pintpot": ("serve", "run", "plan"), "llama": ("serve", "cli")}
_IMAGES = {"vllm": "vllm", "pintpot": "pintpot", r"(?<!o)llama(?!-?swap|.?index)": "llama.cpp"}
_TELLING_FLAG = re.compile(
    r"[-\u2010-\u2015\u2212]+(hf|hf-repo|ctx-size|ngl|n-gpu-layers|n-cpu-moe|ncmoe|ctk|cache-type-k"
    r"|max-model-len)(=.*)?"
)
_MODEL_FLAG = re.compile(r"[-\u2010-\u2015\u2212]+(m|model|hf)(=.*)?")
_PLAIN_VALUE = re.compile(r"-?[0-9][0-9.,]*|.*\.gguf|on|off|b?f16|i?q[0-9]_\w+|turbo[0-9]")
_FULL_STOP = re.compile(r"(?:(?<=[0-9])|(?<=\.gguf))[.,!]$")
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_DOCKERS = ("docker", "podman", "nerdctl")
_WRAPPERS = re.compile(
    r"&|\.|exec|eval|env|sudo|doas|nohup|setsid|time|timeout|nice|ionice|chrt|taskset|numactl|stdbuf"
    r"|screen|tmux|ssh|(ba|z|da)?sh|cmd|start|call|wsl|uvx?|python[\d.]*|conda|docker|podman|if"
)
_NEVER_START = re.compile(
    r"echo|printf|write-\w+|title|logger|p?kill(all)?|pgrep|taskkill|tasklist|grep|which|where|type"
    r"|command|ls|cd|cp|mv|rm|ln|cat|chmod|test|\[+|c?make|git|curl|wget|hf|huggingface-cli|pip3?"
    r"|(system|journal)ctl|(get|stop)-process|llama-(bench|quantize|perplexity|imatrix|gguf.*)"
)


def in_script(
    statements: Iterable[Statement], budget: Budget, mark: str = "backslash", depth: int = 0
) -> list[Launch]:
    """`mark` is what continues a line in this kind of script."""
    return [
        launch
        for statement in _rejoined(statements, mark)
        for launch in in_statement(statement, budget, depth)
    ]


def in_statement(statement: Statement, budget: Budget, depth: int = 0) -> list[Launch]:
    check_nesting(depth)
    words, name = statement.words, f"line {statement.line}"
    if not words or _NEVER_START.fullmatch(head := _program(words[0])):
        return []
    evidence = Evidence.PROGRAM if _WRAPPERS.fullmatch(head) else Evidence.MENTION
    if not _server_at(words, 0):
        if (start := _after_docker_run(words)) is not None:
            found = in_container(docker_run(words[start:]), budget, depth)
            return [replace(x, name=name, notes=statement.notes + x.notes) for x in found]
        for word in words:
            if MENTION.search(word) and re.search(r"\s", word) and not _server_at([word], 0):
                budget.spend(len(word) + len(statement.environ))
                inner = shell.statements(word, Scope(budget, statement.environ))
                inner = (part for part in inner if word not in part.words)  # as `this` stays whole
                if found := in_script(inner, budget, depth=depth + 1):
                    notes = statement.notes
                    return [replace(x, name=name, notes=notes + x.notes) for x in found]

    for index in _likely_places(words):
        if server := _server_at(words, index):
            set_here = filter(None, map(_ASSIGNMENT.fullmatch, words[:index]))
            environ = statement.environ | {match[1]: match[2] for match in set_here}
            rest = words[index + server[1] :]
            if _are_settings(rest, environ, takes_model=server[0] != "llama.cpp"):
                sure = evidence if index else Evidence.PROGRAM
                if sure == Evidence.MENTION:
                    rest = [_FULL_STOP.sub("", word) for word in rest]
                notes = statement.notes
                return [Launch(name, rest, environ, server=server[0], evidence=sure, notes=notes)]
    if is_flag(words[0]) or _has_telling_flag(words):
        rest = words[next(index for index, word in enumerate(words) if is_flag(word)) :]
        rest = [_FULL_STOP.sub("", word) for word in rest]
        return [
            Launch(name, rest, statement.environ, evidence=Evidence.FLAGS, notes=statement.notes)
        ]
    return []


def in_container(container: Container, budget: Budget, depth: int = 0) -> list[Launch]:
    words, environ = container.words, container.environ
    found = in_statement(Statement(words, environ=environ), budget, depth + 1)
    if not found or found[0].evidence == Evidence.FLAGS:  # then the image names the program
        image = container.image.lower()
        server = next((name for known, name in _IMAGES.items() if re.search(known, image)), None)
        if not (server or _has_telling_flag(words) or has_variables(environ)):
            return [] if image else found  # without one, they may still be a server's flags
        if words and words[0] in ("--server", "-s", "--run", "serve", "server"):
            words = words[1:]
        elif found and server != "vllm":
            words = found[0].words
        if not _are_settings(words, environ, takes_model=server in ("vllm", "pintpot")):
            return []
        found = [Launch("", words, environ, server=server or "llama.cpp")]
    sure, notes = Evidence.PROGRAM, container.notes
    return [
        replace(x, evidence=sure, mounts=container.mounts, notes=x.notes + notes) for x in found
    ]


def names_a_model(words: list[str]) -> bool:
    return any(map(_MODEL_FLAG.fullmatch, words))


def has_variables(environ: dict[str, str]) -> bool:
    return any(name.startswith("LLAMA_ARG_") for name in environ)


def orphaned(line: int, first_word: str, mark: str) -> str:
    return (
        f"Line {line} ({first_word[:40]} ...) is orphaned: no {mark} joins it to the command "
        "above, so the server never got it. It is included here."
    )


def _rejoined(statements: Iterable[Statement], mark: str) -> Iterator[Statement]:
    """Gives a server's command back the lines of flags that a lost `mark` cut from it."""
    last, takes_flags, lacks_image = None, False, False
    for statement in statements:
        first = statement.words[0]
        is_wrapped = last and is_flag(last.words[-1]) and _PLAIN_VALUE.fullmatch(first)
        if last and (lacks_image or (takes_flags and (is_flag(first) or is_wrapped))):
            if last.continued or not is_flag(last.words[0]):
                last.notes.append(orphaned(statement.line, first, mark))
            last.words += statement.words
            last.notes += statement.notes
        else:
            yield from [last] if last else []
            last, words = statement, statement.words
            takes_flags = not _NEVER_START.fullmatch(_program(first)) and (
                is_flag(first)
                or _after_docker_run(words) is not None
                or _has_telling_flag(words)
                or any(_server_at(words, index) for index in range(len(words)))
            )
        start = _after_docker_run(last.words[:8]) if len(last.words) < 200 else None
        lacks_image = start is not None and not docker_run(last.words[start:]).image
    yield from [last] if last else []


def _program(word: str) -> str:
    return re.sub(r"\.(exe|sh|bat)$|:$", "", re.split(r"[/\\]", word)[-1].lower())


def _server_at(words: list[str], index: int) -> tuple[str, int] | None:
    """The server that starts there, and how many words name it."""
    if " -" in words[index] and not re.search(r" - ", words[index]):
        return None  # a whole command in quotes
    program = _program(words[index])
    if _LLAMA.fullmatch(program):
        return "llama.cpp", 1
    if program.startswith("vllm.entrypoints."):
        return "vllm", 1
    if "".join(words[index + 1 : index + 2]) in _SUBCOMMANDS.get(program, ()):
        return "llama.cpp" if program == "llama" else program, 2
    return None


def _likely_places(words: list[str]) -> list[int]:
    """In `screen -S llama-server ./llama-server -m x`, the last name before the model is it."""
    end = next((i for i, word in enumerate(words) if i > 1 and _MODEL_FLAG.fullmatch(word)), 0)
    return [0, *range(end - 1, 0, -1), *range(max(end, 1), len(words))]


def _after_docker_run(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if _program(word) in _DOCKERS:
            following = words[index + 1 : index + 3]
            skip = following[:1] == ["container"]
            if following[skip : skip + 1] in (["run"], ["create"]):
                return index + 2 + skip
    return None


def _are_settings(words: list[str], environ: dict[str, str], takes_model: bool) -> bool:
    if not words:
        return has_variables(environ)
    asks = words[0] in ("-h", "--help", "--version", "--list-devices")
    first = next((word for word in words if not UNSET.fullmatch(word)), "")
    return (takes_model or is_flag(first)) and not asks


def _has_telling_flag(words: list[str]) -> bool:
    return any(
        _TELLING_FLAG.fullmatch(word)
        or (_MODEL_FLAG.fullmatch(word) and (word + following).lower().endswith(".gguf"))
        for word, following in zip(words, [*words[1:], ""], strict=False)
    )
