"""An Anthropic Messages request, turned into a conversation."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticUseDefault

from pintpot.chat import Conversation
from pintpot.chat.messages import LineParts
from pintpot.server.dialects.anthropic.response import MessagesBuilder
from pintpot.server.dialects.common.chat_fields import ConversationFields
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.tools import (
    ToolChoice,
    builtin_tool_notes,
    function_call,
    function_tool,
)
from pintpot.server.http.errors import ErrorInfo
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.serving import Events, ResponseBuilder, ServerState


def _listed(content: object) -> object:
    """Blocks that each have a type, from whatever a client or a proxy has made of them."""
    blocks = [content] if isinstance(content, str | dict) else content
    if not isinstance(blocks, list):
        return content
    return [_typed(block) for block in blocks if block is not None]


def _typed(block: object) -> object:
    match block:
        case {"type": str()}:
            return block
        case str(text) | {"text": str(text)}:
            return {"type": "text", "text": text}
    return {"type": "text", "text": json.dumps(block, ensure_ascii=False)}


def _texts(content: object) -> list[str]:
    """The texts of a document or a search result. Nothing, unless all of it is text."""
    blocks = content if isinstance(content, list) else [content]
    blocks = [dict(each) if isinstance(each, RequestModel) else each for each in blocks]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in blocks]
    return texts if all(isinstance(text, str) for text in texts) else []


class InnerBlock(RequestModel):
    """No block is refused for its shape: the client would send it again with every turn."""

    type: str = Field(examples=["text", "image", "thinking", "tool_use", "tool_result"])
    text: str = ""
    source: Any = None
    tool_name: str = ""
    title: Any = None
    content: Any = None

    @field_validator("*", mode="wrap")
    @classmethod
    def _or_its_default(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise PydanticUseDefault from None

    def as_part(self) -> str | Json:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return self.tool_name
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "document" and source.get("type") == "text":
            return str(source.get("data", ""))
        if self.type == "document" and (texts := _texts(source.get("content"))):
            return "\n".join(texts)
        if self.type == "search_result":
            return "\n".join([f"{self.title} ({self.source})", *_texts(self.content)])
        return {"type": self.type, "source": source}


InnerBlocks = Annotated[list[InnerBlock], BeforeValidator(_listed, str | list[InnerBlock])]


class AnthropicBlock(InnerBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | str = Field(default_factory=dict)
    tool_use_id: str = ""
    content: InnerBlocks = Field(default_factory=list)
    is_error: bool = False

    @property
    def is_content(self) -> bool:
        """In an assistant's turn: not a thought, a call, or the result of a built-in tool."""
        return not self.type.endswith(("thinking", "tool_use", "tool_result"))

    def as_result(self) -> Json:
        parts = LineParts(block.as_part() for block in self.content)
        if self.is_error:  # the template has no such flag
            if not (parts and isinstance(parts[0], str)):
                parts.insert(0, "")
            if "error" not in parts[0][:40].lower():
                parts[0] = f"Error: {parts[0]}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


Blocks = Annotated[list[AnthropicBlock], BeforeValidator(_listed, str | list[AnthropicBlock])]


class AnthropicMessage(RequestModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Blocks = Field(default=[])

    def translated(self) -> Iterator[Json]:
        if self.role == "assistant":
            yield self._assistant()
            return
        results = [block.as_result() for block in self.content if block.type == "tool_result"]
        parts = LineParts(block.as_part() for block in self.content if block.type != "tool_result")
        yield from results
        if parts or not results:
            yield {"role": self.role, "content": parts}

    def _assistant(self) -> Json:
        calls = [block for block in self.content if block.type == "tool_use" and block.name]
        thoughts = [block.thinking for block in self.content if block.type == "thinking"]
        return {
            "role": "assistant",
            "content": [block.as_part() for block in self.content if block.is_content],
            "reasoning_content": "\n".join(thoughts),
            "tool_calls": [function_call(b.id, b.name, b.input) for b in calls],
        }


class AnthropicTool(RequestModel):
    name: str = Field(default="", min_length=1)
    type: str = "custom"
    description: str | None = None
    input_schema: Json = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    @property
    def is_client_tool(self) -> bool:
        """Others, such as web search, are defined or run by Anthropic."""
        return self.type in ("custom", "function") or "input_schema" in self.model_fields_set

    @model_validator(mode="after")
    def _is_named(self) -> "AnthropicTool":
        self.require(["name"] * self.is_client_tool, "a tool")
        return self


class AnthropicToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        mode = "required" if self.type in ("any", "tool") else self.type
        allowed = [self.name] if self.type == "tool" else None
        return ToolChoice(mode, allowed, not self.disable_parallel_tool_use)


class MessagesBody(ConversationFields):
    messages: list[AnthropicMessage] = Field(min_length=1)
    system: Blocks = Field(default=[])
    tools: list[AnthropicTool] = Field(default=[])
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    mcp_servers: list[Any] = Field(default=[])  # the vendor would call them, not the client

    def prepare(self, state: ServerState) -> ResponseBuilder:
        refuse("n", self.n != 1, "Use /v1/chat/completions for several choices")
        jobs = self.jobs(state, [self.prompt()])
        # Claude Code drops the reasoning of a reply that names another model than it asked for.
        model = self.model if isinstance(self.model, str) else ""
        return MessagesBuilder(model or state.runtime.name, jobs)

    def while_waiting(self) -> Events:
        return [{"type": "ping"}]

    def on_early_error(self, error_info: ErrorInfo) -> Events:
        return [error_info.for_anthropic()]

    def prompt(self) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": [b.as_part()]} for b in self.system]
        tools = [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if tool.is_client_tool
        ]
        choice = self.tool_choice.read()
        builtin = [tool.name or tool.type for tool in self.tools if not tool.is_client_tool]
        builtin += ["mcp_servers"] * bool(self.mcp_servers)
        messages += builtin_tool_notes(builtin, tools, choice)
        messages += [item for message in self.messages for item in message.translated()]
        return self.conversation(messages, tools, choice, prefill=True)
