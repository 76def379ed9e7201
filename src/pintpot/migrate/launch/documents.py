"""YAML and TOML, read as text: `on`, `0.60` and `8080:80` are what a command would be given."""

import json
import re
import tomllib
from typing import Any

from pintpot.core.text import straighten_quotes
from pintpot.errors import SettingsError
from pintpot.migrate.launch.limits import MAX_NESTING, LimitError, check_expanded, check_nesting

Pairs = list[tuple[str, str]]

_JSON_SCALAR = re.compile(r"[Tt]rue|[Ff]alse|-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?")
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_UNSEEN = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u00ad\u200b-\u200f\u2060\ufeff\ue000]")


def tidy(text: str) -> str:
    """Undoes what editors and web pages do to plain text."""
    text = re.sub("\r{1,2}\n|[\r\x85\u2028\u2029]", "\n", text)
    text = straighten_quotes(_UNSEEN.sub("", _SPACES.sub(" ", text)))
    return re.sub(r"(?<=[a-z][ =])[\u2010-\u2014\u2212](?=[12]\s)", "-", text + "\n")[:-1]


def settings_file(text: str, yaml: bool = False) -> Pairs:
    """Each key of a flat file, with its value as it would follow a flag."""
    if not yaml:
        return pairs(load_toml(text))
    document = load_yaml(tidy(text))
    if not isinstance(document, dict | None):
        raise SettingsError("It must hold keys and values, such as `max-model-len: 4096`.")
    return pairs(typed_inside(document or {}))


def typed_inside(document: dict[Any, Any]) -> dict[Any, Any]:
    """In a YAML value that stands for JSON, `true` and `0.6` are not text."""
    return {key: _typed(x) if isinstance(x, dict) else x for key, x in document.items()}


def pairs(document: dict[Any, Any]) -> Pairs:
    return [(str(key), as_text(value)) for key, value in document.items() if value is not None]


def as_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if isinstance(value, dict):
        return json.dumps(value, default=str, skipkeys=True)
    return str(value).lower() if isinstance(value, bool) else str(value)


def load_toml(text: str) -> dict[str, Any]:
    problem = ""
    for spelling in (text, tidy(text)):
        try:
            document = tomllib.loads(spelling)
            check_nesting(_depth(document))
            return document
        except RecursionError:
            check_nesting(MAX_NESTING + 1)
        except ValueError as error:
            problem = str(error)
    hint = " Put a Windows path in 'single quotes'." if "\\" in text else ""
    raise SettingsError(f"It is not valid TOML: {problem}.{hint}")


def load_yaml(text: str) -> Any:
    """One document, or a list of several. Every scalar is a string, or None."""
    import yaml

    class TextLoader(yaml.SafeLoader):
        yaml_implicit_resolvers = {  # noqa: RUF012  (the library's own class attribute)
            first: [rule for rule in rules if rule[0].endswith((":merge", ":null"))]
            for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }

    def untagged(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
        """For compose's !override and the like. No tag runs any code."""
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return node.value

    TextLoader.yaml_constructors = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag and tag.endswith((":null", ":str", ":seq", ":map"))
    } | {None: untagged}
    hint = " Indent it with spaces, not tabs." if re.search(r"(?m)^ *\t", text) else ""
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    try:
        _measure(yaml.parse(text, TextLoader))
        documents = list(yaml.load_all(text, TextLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"It is not valid YAML at line {line}: {error.problem}.{hint}"
        raise SettingsError(problem) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise SettingsError(
            "It is not valid YAML: it holds a character that YAML forbids."
        ) from None
    return documents if len(documents) > 1 else next(iter(documents), None)


def _measure(events: Any) -> None:
    """Holds the limits on the document as its aliases will make it, before anything is built."""
    import yaml

    anchors: dict[str | None, tuple[int, int]] = {}  # the size and depth of each
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # anchor, size, depth
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            open_nodes.append([event.anchor, 8, 0])
            size = depth = 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = open_nodes.pop()
            depth += 1
            anchors[anchor] = size, depth
        elif isinstance(event, yaml.ScalarEvent):
            size, depth = anchors[event.anchor] = len(event.value) + 8, 0
        elif isinstance(event, yaml.AliasEvent):
            if any(node[0] == event.anchor for node in open_nodes):
                raise LimitError(f"Its alias *{event.anchor} holds itself.")
            size, depth = anchors.get(event.anchor, (0, 0))
        else:
            continue
        open_nodes[-1][1] += size
        open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        check_expanded(open_nodes[-1][1])
        check_nesting(len(open_nodes) - 1 + depth)


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _typed(value: object) -> object:
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, str) and _JSON_SCALAR.fullmatch(value):
        return json.loads(value.lower())
    return value
