"""The tools that a request offers, and the JSON that a parameter's text stands for."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pintpot.chat import schemas
from pintpot.chat.schemas import Schema
from pintpot.chat.surrogates import encodable
from pintpot.errors import RequestError

MAX_NESTING = 100
_LONGEST_LITERAL = 1 << 16  # Python's parser takes far more memory than its input
_LITERAL_START = re.compile(r"\s*([\[{]|True|False|None)")


class Parameter:
    """The model writes a string bare, and any other value as JSON. Only the schema tells which."""

    def __init__(self, schema: object, root: Schema) -> None:
        self.branches = schemas.branches(schema, root)
        self.types = frozenset().union(*map(schemas.types, self.branches))

    def is_string(self, length: int) -> bool:
        """Whether every text of at least this length is a string, and so can be sent on now."""
        return self.types == {"string"} or (self.types == {"string", "null"} and length > 4)

    def to_json(self, text: str) -> str:
        """Text that is not of a type the schema allows stays a string, for the client to judge."""
        return self._typed(text) or json.dumps(text, ensure_ascii=False)

    def _typed(self, text: str) -> str | None:
        if any(text in (schemas.choices(branch) or ()) for branch in self.branches):
            return None
        may_be_string = "string" in self.types
        try:
            value = json.loads(text, strict=False) if may_be_string else read_value(text)
            kind = schemas.type_of(value)
            if kind == "number" and kind not in self.types and value.is_integer():
                value, kind = int(value), "integer"
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        allowed = kind in self.types or (kind == "integer" and "number" in self.types)
        if kind == "string" or not allowed or too_deep(value, MAX_NESTING // 2):
            return None
        if may_be_string and kind not in ("array", "object") and written != text:
            return None  # 3.10 is a version
        return encodable(written, "backslashreplace")


class Tool:
    def __init__(self, name: str, schema: object = None, strict: bool = False) -> None:
        self.name = name
        self.schema = schemas.mapping(schema)
        self.strict = strict

    @cached_property
    def variants(self) -> list[Schema]:
        """The shapes that its arguments can take. Nearly always there is one."""
        return schemas.branches(self.schema, self.schema)

    @property
    def keys(self) -> list[str]:
        """The names in its schema's `properties`."""
        return list(schemas.mapping(self.schema.get("properties")))

    def declares(self, key: str) -> bool:
        return any(key in schemas.mapping(form.get("properties")) for form in self.variants)

    def parameter(self, key: str) -> Parameter:
        """A parameter that the schema does not provide for is a string."""
        if self.declares(key):
            members = (schemas.mapping(form.get("properties")) for form in self.variants)
            options = [each[key] for each in members if key in each]
        else:
            options = [option for form in self.variants for option in _undeclared(form)]
        return Parameter({"anyOf": options} if options else {"type": "string"}, self.schema)


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """The tools by name, from OpenAI's shape with or without its `function` wrapper."""
    if isinstance(tools, str) or not isinstance(tools, Sequence | None):
        raise RequestError("tools must be a list.")
    functions = (function_of(tool, f"tools[{i}]") for i, tool in enumerate(tools or ()))
    return {
        each["name"]: Tool(each["name"], each.get("parameters"), each.get("strict") is True)
        for each in functions
    }


def function_of(item: object, where: str) -> Mapping[str, Any]:
    function = item.get("function", item) if isinstance(item, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]:
        return function
    raise RequestError(f"{where} must be an object with a function.name.")


def read_value(text: str) -> Any:
    """JSON, or a Python literal that JSON could have said. Raises ValueError."""
    try:
        return json.loads(text, strict=False)  # models leave line breaks in strings
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        if len(text) > _LONGEST_LITERAL or not _LITERAL_START.match(text):
            raise
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(error) from None


def too_deep(value: object, levels: int = MAX_NESTING) -> bool:
    members = value.values() if isinstance(value, Mapping) else schemas.listed(value)
    return levels < 0 or any(too_deep(member, levels - 1) for member in members)


def _undeclared(form: Schema) -> list[object]:
    """The schemas that a form has for names outside its `properties`."""
    options = list(schemas.mapping(form.get("patternProperties")).values())
    free_form = form.get("type") == "object" and "properties" not in form and not options
    extra = form.get("additionalProperties", free_form)
    return options if extra is False else [*options, extra]
