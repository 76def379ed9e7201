"""Tools, calls and `tool_choice`, from each dialect's shape to that of OpenAI's chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pintpot.errors import RequestError
from pintpot.server.http.json_io import Json, RequestModel, shorthand


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or none, or required
    allowed: Sequence[str] | None = None
    parallel: bool = True


class NamedTool(RequestModel):
    """Chat keeps a tool's name in `function`, and Responses beside its type."""

    name: str = ""
    namespace: str = ""
    function: "NamedTool | None" = None


class OpenAIToolChoice(NamedTool):
    type: Literal["auto", "none", "required", "any", "function", "custom", "allowed_tools"] = "auto"
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(default=[])
    allowed_tools: "OpenAIToolChoice | None" = None

    def read(self, parallel: bool) -> ToolChoice:
        if self.type == "allowed_tools":
            inner = self.allowed_tools or self
            return ToolChoice(inner.mode, [_name(tool) for tool in inner.tools], parallel)
        if self.type in ("function", "custom") or self.function:
            return ToolChoice("required", [_name(self)], parallel=False)  # exactly one call
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel)


ToolChoiceField = Annotated[
    OpenAIToolChoice,
    shorthand(lambda mode: {"type": mode}, OpenAIToolChoice),
    Field(default_factory=OpenAIToolChoice),
]


def function_tool(name: str, description: str | None, parameters: Json, strict: bool) -> Json:
    """In Chat's shape and order, which is what the model saw in training."""
    described = {} if description is None else {"description": description}
    function = {"name": name, **described, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def flat_name(namespace: str, name: str) -> str:
    """The model knows of no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _name(tool: NamedTool) -> str:
    return flat_name(tool.namespace, (tool.function or tool).name)


def builtin_tool_notes(
    names: Sequence[str], others: Sequence[Json], choice: ToolChoice
) -> list[Json]:
    """A system message that says the vendor's tools are missing, so the model invents no results.

    A request that depends on one, such as web search, is refused. Codex always lists them.
    """
    if not names or choice.mode == "none":
        return []
    listed = ", ".join(dict.fromkeys(names))
    if not others or (choice.allowed and set(choice.allowed) <= set(names)):
        raise RequestError(  # an agent shows this to its model
            f"This server cannot run {listed:.200}: it has no web search or other built-in tools, "
            "so trying again will not help. Use a tool that the client runs itself."
        )
    note = f"These tools are not available here: {listed}. Say so if the task needs one."
    return [{"role": "system", "content": note}]
