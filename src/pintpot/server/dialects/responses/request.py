"""An OpenAI Responses request, turned into a conversation."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from pintpot.chat import Conversation
from pintpot.chat.images import IMAGE_PARTS
from pintpot.chat.messages import LineParts
from pintpot.errors import RequestError
from pintpot.server.dialects.common.chat_fields import ConversationFields
from pintpot.server.dialects.common.compat_fields import refuse
from pintpot.server.dialects.common.fields import TopCount
from pintpot.server.dialects.common.tools import (
    ToolChoiceField,
    builtin_tool_notes,
    flat_name,
    function_call,
    function_tool,
)
from pintpot.server.http.json_io import Json, RequestModel, shorthand

FREE_TEXT = "input"  # the one parameter that the model is shown for a custom tool

_ITEM_TYPES = (
    *("message", "reasoning"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
_OFFER_TOOLS = ("additional_tools", "tool_search_output")
_COMPACTED = "[The start of this conversation is left out: only another provider can read it.]"
_STATELESS = "It keeps no responses, so send the whole conversation in 'input', with store: false"


class InputPart(RequestModel):
    type: str = Field(default="input_text", examples=["input_text", "input_image", "output_text"])
    text: str | None = Field(default=None, validation_alias=AliasChoices("text", "refusal"))
    image_url: Any = None

    def as_part(self) -> str | Json:
        if self.text is None or self.type in IMAGE_PARTS:
            return {"type": self.type, "image_url": self.image_url}
        return self.text


_PartOrText = Annotated[InputPart, shorthand(lambda text: {"text": text}, InputPart)]
Parts = Annotated[list[_PartOrText], shorthand(lambda text: [text], list[InputPart])]


def _as_output(value: Any) -> Any:
    """Some clients send a tool's own JSON."""
    parts = isinstance(value, list) and all(isinstance(v, dict) and "type" in v for v in value)
    return value if parts or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _content(parts: Sequence[InputPart]) -> LineParts:
    return LineParts(part.as_part() for part in parts)


class ResponsesTool(RequestModel):
    type: str = Field(default="function", examples=["function", "custom", "namespace"])
    name: str = Field(default="", min_length=1)
    description: str | None = None
    parameters: Json = Field(default={"type": "object", "properties": {}})
    strict: bool = False
    format: Json = Field(default={})
    tools: list["ResponsesTool"] = Field(default=[])

    @model_validator(mode="after")
    def _is_named(self) -> "ResponsesTool":
        self.require(["name"] * (self.type in ("function", "custom", "namespace")), "a tool")
        return self

    def as_function(self, name: str) -> Json:
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar := self.format.get("definition"):
            text["description"] += f" It must match this grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
        return function_tool(name, self.description, parameters, strict=True)


class Item(RequestModel):
    type: str = Field(default="message", examples=list(_ITEM_TYPES))
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: Any = ""
    output: Annotated[Parts, BeforeValidator(_as_output)] = Field(default_factory=list)
    tools: list[ResponsesTool] = Field(default=[])  # that are offered from here on

    @model_validator(mode="before")
    @classmethod
    def _reads_only_its_own(cls, value: Any) -> Any:
        """Other kinds of item use the same names for other things."""
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind in _ITEM_TYPES:
            return value
        if "compaction" in kind:
            return {"role": "user", "content": _COMPACTED}
        return {"type": kind, "tools": value.get("tools") if kind in _OFFER_TOOLS else None}

    @model_validator(mode="after")
    def _is_complete(self) -> "Item":
        # Proxies give an assistant's turn no content if it has only calls.
        if self.type == "message" and self.role != "assistant":
            self.require(("role", "content"), "a message item")
        return self

    def as_call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {FREE_TEXT: self.input}
        return function_call(self.call_id, flat_name(self.namespace, self.name), arguments)


class ResponsesFields(ConversationFields):
    input: Annotated[
        list[Item],
        shorthand(lambda text: [{"role": "user", "content": text}] * bool(text), list[Item]),
    ]
    instructions: str | None = None
    tools: list[ResponsesTool] = Field(default=[])
    tool_choice: ToolChoiceField
    parallel_tool_calls: bool = True
    include: list[str] = Field(default=[])
    top_logprobs: TopCount = 0
    metadata: Json = Field(default={})
    # Known so that they can be refused: ignoring one would give another answer than was asked for.
    previous_response_id: str = ""
    stored_conversation: Any = Field(default=None, alias="conversation")
    stored_prompt: Any = Field(default=None, alias="prompt")
    background: bool = False

    def offered(self) -> dict[str, tuple[str, ResponsesTool]]:
        """By the name that the model sees, each tool that the client runs, and its namespace."""
        found = {}
        for outer in [*self.tools, *(tool for item in self.input for tool in item.tools)]:
            namespace = outer.name if outer.type == "namespace" else ""
            for tool in outer.tools if namespace else [outer]:
                if tool.type in ("function", "custom"):  # OpenAI's servers run the others
                    found[flat_name(namespace, tool.name)] = (namespace, tool)
        return found

    def prompt(self) -> Conversation:
        refuse("n", self.n != 1, "Use /v1/chat/completions for several choices")
        refuse("previous_response_id", bool(self.previous_response_id), _STATELESS)
        refuse("conversation", bool(self.stored_conversation), _STATELESS)
        refuse("prompt", isinstance(self.stored_prompt, dict), "Put its text in 'instructions'")
        refuse("background", self.background, "Stream the answer instead")
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        tools = [tool.as_function(name) for name, (_, tool) in self.offered().items()]
        choice = self.tool_choice.read(self.parallel_tool_calls)
        ours = ("function", "custom", "namespace")
        notes = builtin_tool_notes(
            [t.type for t in self.tools if t.type not in ours], tools, choice
        )
        messages = [*system, *notes, *_messages(self.input)] or [{"role": "user", "content": ""}]
        return self.conversation(messages, tools, choice)


def _messages(items: Sequence[Item]) -> Iterator[Json]:
    """The reasoning, text and calls of one turn are items of their own, but one message."""
    turn: list[Item] = []
    for index, item in enumerate(items):
        if item.type not in _ITEM_TYPES:
            refuse(f"input[{index}].type", item.type == "item_reference", _STATELESS)
            known = item.type in _OFFER_TOOLS or item.type.endswith(("_call", "_output"))
            if known or index < len(items) - 1:  # history, which the client will always send
                continue
            raise RequestError(f"input[{index}].type must be one of {', '.join(_ITEM_TYPES)}.")
        result = item.type.endswith("_output")
        is_assistant = item.role == "assistant" if item.type == "message" else not result
        if turn and (not is_assistant or (item.type == "reasoning" != turn[-1].type)):
            yield _assistant(turn)
            turn = []
        if is_assistant:
            turn.append(item)
        elif result:
            yield {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}
        else:
            yield {"role": item.role, "content": _content(item.content)}
    if turn:
        yield _assistant(turn)


def _assistant(turn: Sequence[Item]) -> Json:
    thoughts = [item.content or item.summary for item in turn if item.type == "reasoning"]
    said = [part for item in turn if item.type == "message" for part in item.content]
    return {
        "role": "assistant",
        "content": _content(said),
        "reasoning_content": "\n".join(part.text or "" for parts in thoughts for part in parts),
        "tool_calls": [item.as_call() for item in turn if item.type.endswith("_call")],
    }
