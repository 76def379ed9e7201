"""The servers in a compose file, a Kubernetes manifest or llama-swap's configuration."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pintpot.errors import SettingsError
from pintpot.migrate.launch import commands, containers
from pintpot.migrate.launch.documents import load_yaml
from pintpot.migrate.launch.lexer import split
from pintpot.migrate.launch.limits import LimitError, check_nesting
from pintpot.migrate.launch.records import Launch, Statement
from pintpot.migrate.launch.scope import Budget, Scope

# Inside a folded command YAML would keep these as text, which no one means.
_COMMENT = re.compile(r"""(?m)^[ \t]*#.*|^([ \t]*--?[A-Za-z][^\n"'#]{0,300})[ \t]#.*""")
_DOCUMENT = re.compile(
    r"(?m)^(?:services|models|macros|version|x-[\w-]+):.*\n(?:(?:[- \t#].*|[\w.-]+:.*|)(?:\n|\Z))*+"
)
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_CHOSEN_PORT = re.compile(r"--port[ =]{1,9}(\"?)\$\{PORT\}\1")


def launches(text: str, budget: Budget) -> list[Launch]:
    text = _COMMENT.sub(r"\1", text)
    try:
        document = load_yaml(text)
    except SettingsError as error:  # perhaps only because of the sentences around it
        if isinstance(error, LimitError) or not (part := _DOCUMENT.search(text)):
            raise
        if re.search(r"(?m)^[ \t]+\S", text[part.end() :]):  # no: the document itself goes on
            raise
        document = load_yaml("\n" * text.count("\n", 0, part.start()) + part[0])
    if isinstance(document, list) and all(isinstance(word, str) for word in document):
        document = {"command": document}  # that much of a service, pasted alone
    macros = _macros(document)
    found = []
    for name, entry in _entries(document, "the file"):
        if isinstance(entry.get("cmd"), str):
            here = _swapped(entry, macros | _macros(entry) | {"MODEL_ID": name}, budget)
        else:
            here = commands.in_container(containers.service(entry, Scope(budget)), budget)
        found += [replace(launch, name=name) for launch in here]
    return found


def _entries(node: object, name: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Every mapping that describes a program, with its name."""
    if isinstance(node, list):
        for item in node:
            yield from _entries(item, name)
    elif isinstance(node, dict):
        programs = [node.get(key) for key in ("cmd", "image", "command", "entrypoint", "args")]
        if any(isinstance(value, str | list) for value in programs) or "environment" in node:
            yield str(node.get("name", name) if name == "containers" else name), node
            return
        for key, value in node.items():
            if key != "macros" and not str(key).startswith("x-"):  # only there to be used elsewhere
                yield from _entries(value, str(key))


def _macros(node: object) -> dict[str, str]:
    macros = node.get("macros") if isinstance(node, dict) else None
    items = macros.items() if isinstance(macros, dict) else ()
    return {str(name): value for name, value in items if isinstance(value, str)}


def _swapped(entry: dict[Any, Any], macros: Mapping[str, str], budget: Budget) -> list[Launch]:
    notes = []

    def filled(text: str, depth: int = 0) -> str:
        check_nesting(depth)
        budget.spend(len(text) + 1)
        return _MACRO.sub(lambda macro: value(macro, depth), text)

    def value(macro: re.Match[str], depth: int) -> str:
        if macro[1] in macros:
            return filled(macros[macro[1]], depth + 1)
        if macro[1] == "PORT":
            return macro[0]
        notes.append(f"{macro[0]} is not set in the file, so it counts as empty.")
        return ""

    budget.spend(len(macros))
    line, ports = _CHOSEN_PORT.subn("", filled(entry["cmd"]))
    if ports:
        notes.append("llama-swap chooses the port. To stay behind it, add --port ${PORT}.")
    variables = entry["env"] if isinstance(entry.get("env"), list) else []
    environ = dict(filled(text).partition("=")[::2] for text in variables if isinstance(text, str))
    return commands.in_statement(Statement(split(line), environ=environ, notes=notes), budget)
