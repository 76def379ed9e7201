"""A chat template's capabilities, detected by rendering samples, as llama.cpp does."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pintpot.chat.template.renderer import RenderError

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_USER_MESSAGE = {"role": "user", "content": "Hello"}
_TOOL = {
    "name": "probe_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"probe_key": {"type": "boolean"}}},
}
_CALL = {"name": "probe_call", "arguments": {"probe_key": False}}
_SAMPLE: dict[str, Any] = {
    "messages": [
        _USER_MESSAGE,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "probe_thought",
            "tool_calls": [{"id": "probecall", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": "probecall", "content": "probe_result"},
    ],
    "tools": [{"type": "function", "function": _TOOL}],
}


class TemplateCapabilities:
    """Each is detected when it is first needed."""

    def __init__(
        self, source: str, render: Callable[[dict[str, Any]], str], efforts: Sequence[str] = ()
    ) -> None:
        """`efforts` are the model's levels, if they are known."""
        self._known_efforts = efforts
        self._source = source
        self._render = render

    @property
    def supports_tools(self) -> bool:
        return "probe_tool" in self._with_tools

    @property
    def supports_tool_calls(self) -> bool:
        return "probe_call" in self._with_call

    @property
    def supports_tool_responses(self) -> bool:
        return "probe_result" in self._with_call

    @property
    def prints_python_literals(self) -> bool:
        """Whether it prints Python's False for an argument, which no model writes."""
        return "False" in self._with_call.partition("probe_call")[2]

    @property
    def shows_reasoning(self) -> bool:
        """Of a call since the user's newest message."""
        return "probe_thought" in self._with_call

    @cached_property
    def cannot_preserve_thinking(self) -> bool:
        """Whether it drops that reasoning at the user's next message, and has no switch."""
        if not self.shows_reasoning or "preserve_thinking" in self._source:
            return False
        later = self._try(_SAMPLE | {"messages": [*_SAMPLE["messages"], _USER_MESSAGE]})
        return bool(later) and "probe_thought" not in later

    def nearest_effort(self, effort: object) -> object:
        """The level itself if the template has it, or else the nearest. None if it has none."""
        if "reasoning_effort" not in self._source:
            return effort
        if effort not in EFFORTS:
            return effort if self._accepts(effort) else None
        place = EFFORTS.index(effort)
        known = self._efforts  # a tie goes to the higher level
        return min(known, key=lambda each: abs(EFFORTS.index(each) - place - 0.1), default=None)

    @cached_property
    def _efforts(self) -> list[str]:
        return list(filter(self._accepts, EFFORTS))

    def _accepts(self, effort: object) -> bool:
        if self._known_efforts:
            return effort in self._known_efforts
        return bool(self._try({"messages": [_USER_MESSAGE], "reasoning_effort": effort}))

    @cached_property
    def _with_tools(self) -> str:
        return self._try(_SAMPLE | {"messages": [_USER_MESSAGE]})

    @cached_property
    def _with_call(self) -> str:
        return self._try(_SAMPLE)

    def _try(self, variables: dict[str, Any]) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(variables)
        except RenderError:
            return ""
