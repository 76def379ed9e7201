"""The request fields that all chat dialects share, mostly the switches for reasoning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field

from pintpot.chat import Conversation
from pintpot.runtime import TextRequest
from pintpot.server.dialects.common.fields import (
    Count,
    Format,
    GenerationFields,
    Prompt,
    TextOptions,
)
from pintpot.server.dialects.common.tools import ToolChoice
from pintpot.server.http.json_io import Json, RequestModel
from pintpot.server.serving import ServerState

_BUDGET_NAMES = (
    *("reasoning_budget", "reasoning_budget_tokens", "max_reasoning_tokens"),
    *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "max_thinking_tokens"),
)


class Thinking(RequestModel):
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

    def _text_request(self, state: ServerState, prompt: Prompt, top_logprobs: int) -> TextRequest:
        request = super()._text_request(state, prompt, top_logprobs)
        return replace(request, reasoning_format=self.reasoning_format)

    def _answer_schemas(self) -> list[Json | None]:
        formats = self.text.format, self.output_config.format, self.output_format
        return [*super()._answer_schemas(), *(each.wanted() for each in formats if each)]

    def conversation(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        choice: ToolChoice,
        prefill: bool = False,
    ) -> Conversation:
        objects = [_thinking(given) for given in (self.thinking, self.reasoning)]
        switches = [self.enable_thinking, Thinking(effort=self.reasoning_effort).on]
        kwargs = dict(self.chat_template_kwargs)
        if self.preserve_thinking is not None:
            kwargs.setdefault("preserve_thinking", self.preserve_thinking)
        budget = _first(self.reasoning_budget, *(given.budget_tokens for given in objects))
        thinking = _first(*switches, *(given.on for given in objects))
        efforts = [self.reasoning_effort, self.output_config.effort, *(a.effort for a in objects)]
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


def _thinking(given: Thinking | bool | str | None) -> Thinking:
    if isinstance(given, Thinking):
        return given
    return Thinking(enabled=given) if isinstance(given, bool) else Thinking(effort=given)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
