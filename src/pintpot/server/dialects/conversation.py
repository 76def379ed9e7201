"""What the three chat dialects share: the switches for reasoning, and the forms of tools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from pintpot.chat import Conversation
from pintpot.runtime import TextRequest
from pintpot.server.dialects.fields import Count, Format, GenerationFields, Prompt, TextOptions
from pintpot.server.http.exchange import Service
from pintpot.server.http.wire import Json, WireModel

_BUDGET_NAMES = (
    *("reasoning_budget", "reasoning_budget_tokens", "max_reasoning_tokens"),
    *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "max_thinking_tokens"),
)


def shorthand(expand: Callable[[str], Any], full: Any) -> BeforeValidator:
    """A string may stand for a value of the type `full`. As a union, errors would name both."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | full,
    )


class Thinking(WireModel):
    """Anthropic's `thinking`, or the `reasoning` of OpenAI and OpenRouter."""

    type: str | None = Field(default=None, examples=["enabled", "adaptive", "disabled"])
    enabled: bool | None = None
    effort: str | int | None = Field(default=None, examples=["none", "medium"])
    summary: str | None = None
    budget_tokens: Count | None = Field(
        default=None, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )

    @property
    def on(self) -> bool | None:
        if self.effort == "none":
            return False
        return self.enabled if self.type is None else self.type != "disabled"


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or none, or required
    allowed: Sequence[str] | None = None
    parallel: bool = True


class NamedTool(WireModel):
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


class OutputConfig(TextOptions):
    effort: str | None = None


class ConversationFields(GenerationFields):
    """Each dialect takes the others' switches, since proxies and plug-ins mix them."""

    chat_template_kwargs: Json = Field(default={})
    thinking: Thinking | bool | str | None = Field(
        default=None,
        description="an object or a boolean",
        validation_alias=AliasChoices("thinking", "think"),
    )
    reasoning: Thinking | bool | str | None = Field(
        default=None, description="an object or a boolean"
    )
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_budget: Count | None = Field(
        default=None, validation_alias=AliasChoices(*_BUDGET_NAMES)
    )
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None

    def _text_request(self, service: Service, prompt: Prompt, top_logprobs: int) -> TextRequest:
        asked = super()._text_request(service, prompt, top_logprobs)
        return replace(asked, reasoning_format=self.reasoning_format)

    def _answer_schemas(self) -> list[Json | None]:
        forms = self.text.format, self.output_config.format, self.output_format
        return [*super()._answer_schemas(), *(form.wanted() for form in forms if form)]

    def conversation(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        choice: ToolChoice,
        prefill: bool = False,
    ) -> Conversation:
        asked = [_thinking(given) for given in (self.thinking, self.reasoning)]
        switches = [self.enable_thinking, Thinking(effort=self.reasoning_effort).on]
        kwargs = dict(self.chat_template_kwargs)
        if self.preserve_thinking is not None:
            kwargs.setdefault("preserve_thinking", self.preserve_thinking)
        budget = _first(self.reasoning_budget, *(given.budget_tokens for given in asked))
        thinking = _first(*switches, *(given.on for given in asked))
        efforts = [self.reasoning_effort, self.output_config.effort, *(a.effort for a in asked)]
        effort = next((each for each in efforts if isinstance(each, str) and each != "none"), None)
        return Conversation(
            messages,
            tools,
            kwargs,
            tool_choice=choice.mode,
            allowed_tools=choice.allowed,
            parallel_tool_calls=choice.parallel,
            thinking=thinking,
            reasoning_budget=budget,
            reasoning_effort=effort,
            prefill=prefill,
        )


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


def _thinking(given: Thinking | bool | str | None) -> Thinking:
    if isinstance(given, Thinking):
        return given
    return Thinking(enabled=given) if isinstance(given, bool) else Thinking(effort=given)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
