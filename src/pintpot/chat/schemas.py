"""What a JSON schema says about types. Malformed parts are ignored, and never an error."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product, starmap
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

TYPES = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
# The keywords that narrow a type down. Any other is a note, a type, or a way to combine schemas.
LIMITS = frozenset(
    """enum const pattern format minLength maxLength minimum maximum exclusiveMinimum
    exclusiveMaximum multipleOf minItems maxItems uniqueItems contains minContains maxContains
    unevaluatedItems minProperties maxProperties patternProperties propertyNames dependencies
    dependentRequired dependentSchemas unevaluatedProperties not if then else""".split()  # noqa: SIM905
)
# References can loop or multiply, and the engine's thread waits while they are followed.
_MAX_STEPS = 1 << 16
MAX_DEPTH = 32
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_PYTHON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_IMPLIED_BY = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum"),
}


def type_of(value: object) -> str:
    return "null" if value is None else _PYTHON_TYPES.get(type(value), "object")


def mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def choices(schema: Schema) -> Sequence[Any] | None:
    """The only values that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else listed(schema.get("enum")) or None


def types(schema: Schema) -> frozenset[str]:
    """The types that one of the `branches` allows."""
    if values := choices(schema):
        return frozenset(map(type_of, values))
    given = listed(schema.get("type")) or [schema.get("type")]
    named = {name.lower() for name in given if isinstance(name, str)} & TYPES
    named = named or {name for name, keys in _IMPLIED_BY.items() if schema.keys() & keys}
    if named and schema.get("nullable") is True:  # OpenAPI's spelling
        named.add("null")
    return frozenset(named) or TYPES


def branches(schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, with references followed and `allOf` merged in. At least one.

    A condition that takes too many steps is left out whole: part of it would forbid good values.
    """
    steps = 0

    def affords(cost: int) -> bool:
        nonlocal steps
        if steps + cost > _MAX_STEPS:
            return False
        steps += cost
        return True

    def expand(node: Schema, depth: int) -> list[Schema]:
        if depth and not affords(len(node)):
            return [{}]
        found: list[Schema] = [{k: v for k, v in node.items() if k not in _COMBINERS}]
        for options in _conditions(node, root):
            if depth > MAX_DEPTH or not affords(len(options)):
                break
            others = [each for option in options for each in expand(mapping(option), depth + 1)]
            cost = len(others) * sum(map(_size, found)) + len(found) * sum(map(_size, others))
            if affords(cost):
                found = list(starmap(_merge, product(found, others)))
        return found

    return expand(mapping(schema), 0)


def loosen(schema: object, depth: int = 0) -> Schema:
    """Its shape alone, without the keywords that can be hard to enforce."""
    node = mapping(schema) if depth < MAX_DEPTH else {}
    result: dict[str, Any] = {}
    if values := choices(node):
        result["enum"] = values
    elif (named := types(node)) != TYPES:
        result["type"] = sorted(named)
    for key in ("properties", "$defs", "definitions"):
        if members := mapping(node.get(key)):
            result[key] = {name: loosen(each, depth + 1) for name, each in members.items()}
    if options := listed(node.get("anyOf")) or listed(node.get("oneOf")):
        result["anyOf"] = [loosen(option, depth + 1) for option in options]
    if parts := listed(node.get("allOf")):
        result["allOf"] = [loosen(part, depth + 1) for part in parts]
    if isinstance(node.get("items"), Mapping) and "prefixItems" not in node:
        result["items"] = loosen(node["items"], depth + 1)
    if node.get("additionalProperties") is False and "patternProperties" not in node:
        result["additionalProperties"] = False
    if names := required(node):
        result["required"] = names
    if str(node.get("$ref")).startswith("#"):
        result["$ref"] = node["$ref"]
    return result


def unwrapped(given: Schema) -> Any:
    """The schema in OpenAI's {"name", "schema", "strict"}, or else `given`, which is one itself."""
    return given.get("schema", given)


def is_only_a_wrapper(given: Schema) -> bool:
    return bool(given) and given.keys() <= {"name", "strict", "description"}


def without_notes(schema: Schema) -> Schema:
    return {k: v for k, v in schema.items() if k not in ("description", "title", "default")}


def required(schema: Schema) -> list[str]:
    return [name for name in listed(schema.get("required")) if isinstance(name, str)]


def _conditions(node: Schema, root: Schema) -> Iterator[Sequence[Any]]:
    """Lists of schemas. A value fits at least one of each list."""
    if isinstance(reference := node.get("$ref"), str):
        yield [_follow(reference, root)]
    yield from ([part] for part in listed(node.get("allOf")))
    yield from filter(None, (listed(node.get("anyOf")), listed(node.get("oneOf"))))


def _size(schema: Schema) -> int:
    """The steps that merging it takes."""
    members = len(mapping(schema.get("properties"))) + len(listed(schema.get("required")))
    return 1 + len(schema) + members


def _follow(reference: str, root: Schema) -> object:
    start, *path = unquote(reference).split("/")
    node: object = root if start == "#" else None
    for name in path:
        if (items := listed(node)) and name.isdecimal() and len(name) < 10:
            node = items[int(name)] if int(name) < len(items) else None
        else:
            node = mapping(node).get(name.replace("~1", "/").replace("~0", "~"))
    return node


def _merge(first: Schema, second: Schema) -> Schema:
    merged = {**first, **second}
    if "properties" in first and "properties" in second:
        ours, theirs = mapping(first["properties"]), mapping(second["properties"])
        both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
        merged["properties"] = {**ours, **theirs, **both}
    if names := required(first) + required(second):
        merged["required"] = names
    return merged
