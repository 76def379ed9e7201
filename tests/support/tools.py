"""Tools for tests to offer."""

from typing import Any

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(
    name: str, properties: dict[str, Any], strict: bool = False, **more: Any
) -> dict[str, Any]:
    """Its parameters are all required, unless `required` is given."""
    parameters = {"type": "object", "properties": properties, "required": list(properties), **more}
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}
