"""What a chat template does with tools, calls and levels of effort, found by rendering samples."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pintpot.chat.template.renderer import RenderError

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_QUESTION = {"role": "user", "content": "Hello"}
_TOOL = {
    "name": "probe_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"probe_key": {"type": "boolean"}}},
}
_CALL = {"name": "probe_call", "arguments": {"probe_key": False}}
_SAMPLE = {
    "messages": [
        _QUESTION,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "probecall", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": "probecall", "content": "probe_result"},
    ],
    "tools": [{"type": "function", "function": _TOOL}],
}


class Habits:
    """Each is found when it is first needed."""

    def __init__(self, source: str, render: Callable[[dict[str, Any]], str]) -> None:
        self._source = source
        self._render = render

    @property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._with_tools

    @property
    def shows_calls(self) -> bool:
        return "probe_call" in self._with_call

    @property
    def shows_results(self) -> bool:
        return "probe_result" in self._with_call

    @property
    def spells_as_python(self) -> bool:
        """Whether an argument comes out as False, which no model writes."""
        return "False" in self._with_call.partition("probe_call")[2]

    def nearest_effort(self, asked: object) -> object:
        """The level itself if the template has it, or else the nearest. None if it has none."""
        if "reasoning_effort" not in self._source:
            return asked
        if asked not in EFFORTS:
            return asked if self._takes(asked) else None
        place = EFFORTS.index(asked)
        known = self._efforts  # of two that are as near, the higher
        return min(known, key=lambda each: abs(EFFORTS.index(each) - place - 0.1), default=None)

    @cached_property
    def _efforts(self) -> list[str]:
        return list(filter(self._takes, EFFORTS))

    def _takes(self, effort: object) -> bool:
        return bool(self._try({"messages": [_QUESTION], "reasoning_effort": effort}))

    @cached_property
    def _with_tools(self) -> str:
        return self._try(_SAMPLE | {"messages": [_QUESTION]})

    @cached_property
    def _with_call(self) -> str:
        return self._try(_SAMPLE)

    def _try(self, variables: dict[str, Any]) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(variables)
        except RenderError:
            return ""
