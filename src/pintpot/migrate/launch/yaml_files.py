"""Compose files, Kubernetes manifests, llama-swap's configuration and vLLM's --config."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pintpot.errors import SettingsError
from pintpot.migrate.launch import docker, shell
from pintpot.migrate.launch.command import UNSET_NOTE, Command
from pintpot.migrate.launch.limits import ExpansionLimit, LimitError, check_nesting
from pintpot.migrate.launch.variables import Scope
from pintpot.options.config_file import Pairs, as_pairs, normalize_text

# Inside a folded command YAML would keep these as text, which no one means.
_COMMENT = re.compile(r"""(?m)^[ \t]*#.*|^([ \t]*--?[A-Za-z][^\n"'#]{0,300})[ \t]#.*""")
_DOCUMENT = re.compile(
    r"(?m)^(?:services|models|macros|version|x-[\w-]+):.*\n(?:(?:[- \t#].*|[\w.-]+:.*|)(?:\n|\Z))*+"
)
_JSON_SCALAR = re.compile(r"[Tt]rue|[Ff]alse|-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?")


def read_yaml(text: str, limit: ExpansionLimit) -> Iterator[Command]:
    text = _COMMENT.sub(r"\1", text)
    try:
        document = _load(text)
    except SettingsError as error:  # perhaps only because of the sentences around it
        part = None if isinstance(error, LimitError) else _DOCUMENT.search(text)
        if not part or re.search(r"(?m)^[ \t]+\S", text[part.end() :]):  # the document goes on
            raise
        document = _load("\n" * text.count("\n", 0, part.start()) + part[0])
    if isinstance(document, list) and all(isinstance(word, str) for word in document):
        document = {"command": document}  # that much of a service, pasted alone
    macros = _macros(document)
    for name, entry in _entries(document, "the file"):
        if isinstance(entry.get("cmd"), str):
            yield _llama_swap(name, entry, macros | _macros(entry) | {"MODEL_ID": name}, limit)
        else:
            yield docker.read_service(name, entry, Scope(limit, "compose"))


def read_vllm_config(text: str) -> Pairs:
    document = _load(normalize_text(text))
    if not isinstance(document, dict | None):
        raise SettingsError("It must hold keys and values, such as `max-model-len: 4096`.")
    items = (document or {}).items()
    return as_pairs({key: _as_json(x) if isinstance(x, dict) else x for key, x in items})


def _as_json(value: object) -> object:
    """In a mapping that stands for a flag's JSON, `true` and `0.6` are not text."""
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    is_typed = isinstance(value, str) and _JSON_SCALAR.fullmatch(value)
    return json.loads(str(value).lower()) if is_typed else value


def _load(text: str) -> Any:
    """One document, or a list of several. Scalars stay text, so `0.60` and `8080:80` survive."""
    import yaml

    def build(node: yaml.Node, parents: tuple[yaml.Node, ...] = ()) -> Any:
        """Only nodes are composed, so no tag runs any code. An alias counts at each use."""
        if isinstance(node, yaml.ScalarNode):
            limit.add(len(node.value) + 8)
            return None if node.tag.endswith(":null") else node.value
        if node in parents:
            raise LimitError(f"Its anchor on line {node.start_mark.line + 1} holds itself.")
        check_nesting(len(parents := (*parents, node)))
        limit.add(8)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, parents) for item in node.value]
        merged, own = dict[Any, Any](), {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "found unhashable key", key.start_mark)
            built = build(value, parents)
            if not key.tag.endswith(":merge"):
                own[build(key)] = built
                continue
            for other in reversed(built) if isinstance(built, list) else [built]:
                if not isinstance(other, dict):
                    raise yaml.MarkedYAMLError(None, None, "<< takes mappings", value.start_mark)
                merged |= other
        return merged | own

    limit = ExpansionLimit()
    hint = " Indent it with spaces, not tabs." if re.search(r"(?m)^ *\t", text) else ""
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # composing recurses, so this comes first
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            check_nesting(depth)
        documents = [build(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
        return documents if len(documents) > 1 else next(iter(documents), None)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f" at line {line}: {error.problem}.{hint}"
    except (yaml.YAMLError, ValueError, OverflowError):
        problem = ": it holds a character that YAML forbids."
    raise SettingsError(f"It is not valid YAML{problem}")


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


def _llama_swap(
    name: str, entry: dict[Any, Any], macros: Mapping[str, str], limit: ExpansionLimit
) -> Command:
    notes = []

    def expand(text: str, depth: int = 0) -> str:
        check_nesting(depth)
        limit.add(len(text) + 1)
        return re.sub(r"\$\{([\w.-]+)\}", lambda macro: value(macro, depth), text)

    def value(macro: re.Match[str], depth: int) -> str:
        if macro[1] in macros:
            return expand(macros[macro[1]], depth + 1)
        if macro[1] == "PORT":
            return macro[0]
        notes.append(macro[0] + UNSET_NOTE)
        return ""

    limit.add(len(macros))
    line, ports = re.subn(r'--port[ =]{1,9}("?)\$\{PORT\}\1', "", expand(entry["cmd"]))
    if ports:
        notes.append("llama-swap chooses the port. To stay behind it, add --port ${PORT}.")
    variables = entry["env"] if isinstance(entry.get("env"), list) else []
    environ = dict(expand(text).partition("=")[::2] for text in variables if isinstance(text, str))
    return Command(name, shell.split(line), environ, notes)
