"""From a JSON schema to as much of it as llguidance can enforce, and what that leaves out."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pintpot.chat import schemas
from pintpot.chat.grammar.validator import GrammarValidator
from pintpot.chat.schemas import Schema
from pintpot.chat.tools import Parameter

BOUNDED_SPACE = {"whitespace_pattern": r"[ \t\n]{1,40}"}  # unbounded, a model can pad for ever

_ONE_SCHEMA = ("items", "additionalProperties")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_STRUCTURE = frozenset([*_ONE_SCHEMA, *_LISTS_OF_SCHEMAS, *_SCHEMAS_BY_NAME, "required"])


class SchemaRules:
    def __init__(self, validator: GrammarValidator) -> None:
        self._validator = validator
        self.left_out: set[str] = set()

    def take_left_out(self) -> set[str]:
        """The keywords that the rules since the last call do not enforce."""
        taken, self.left_out = self.left_out, set()
        return taken

    def json(self, schema: Schema, options: Mapping[str, Any], root: Schema | None = None) -> str:
        """A rule for JSON that fits. If the schema is a part of `root`, references lead there."""
        whole = schema if root is None else _with_root(schema, root)
        for attempt in self._attempts(whole):
            guidance = {"coerce_one_of": True, **options}
            rule = "%json " + json.dumps({**attempt, "x-guidance": guidance}, default=str)
            if not attempt or self._validator.compiles(f"start: {rule}"):
                if attempt is not whole:
                    self.left_out |= _limits(whole) - _limits(attempt)
                return rule
        raise AssertionError("the last attempt allows any JSON")

    def _attempts(self, schema: Schema) -> Iterator[Schema]:
        yield schema
        yield self._pruned(schema)
        yield schemas.loosen(schema)
        self.left_out.add("its shape")
        yield {"type": sorted(Parameter(schema, schema).types)}
        yield {}

    def _pruned(self, node: Any, depth: int = 0) -> Any:
        """The schema without each keyword that does not compile together with those before it."""
        if not isinstance(node, Mapping) or depth > schemas.MAX_DEPTH:
            return node
        kept = {key: value for key, value in node.items() if key in ("type", "$ref")}
        own = {key: value for key, value in kept.items() if key == "type"}
        for key, value in node.items():
            if key in _ONE_SCHEMA:
                kept[key] = self._pruned(value, depth + 1)
            elif key in _LISTS_OF_SCHEMAS and isinstance(value, list):
                kept[key] = [self._pruned(each, depth + 1) for each in value]
            elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
                kept[key] = {name: self._pruned(each, depth + 1) for name, each in value.items()}
            elif key in _STRUCTURE or (
                key in schemas.LIMITS and self._add_if_it_compiles(own, key, value)
            ):
                kept[key] = value
            elif key in schemas.LIMITS:
                self.left_out.add(key)
        return kept

    def _add_if_it_compiles(self, own: dict[str, Any], key: str, value: object) -> bool:
        fits = self._validator.compiles(
            f"start: %json {json.dumps(own | {key: value}, default=str)}"
        )
        if fits:
            own[key] = value
        return fits


def _limits(node: Any, depth: int = 0) -> set[str]:
    """Its keywords that limit a value, at any depth."""
    if not isinstance(node, Mapping) or depth > schemas.MAX_DEPTH:
        return set()
    inner = [node.get(key) for key in _ONE_SCHEMA]
    inner += [each for key in _LISTS_OF_SCHEMAS for each in schemas.listed(node.get(key))]
    inner += [each for key in _SCHEMAS_BY_NAME for each in schemas.mapping(node.get(key)).values()]
    return set(node.keys() & schemas.LIMITS).union(*(_limits(each, depth + 1) for each in inner))


def _with_root(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    moved: Schema = _move_references(schema)
    return schema if moved == schema else {**moved, "$defs": {"root": _move_references(root)}}


def _move_references(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_move_references(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {k: _move_references(v) for k, v in node.items() if k not in ("$id", "$schema")}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
