"""The contract of a chat format: its tags, its call syntax, and the grammar of its calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from pintpot.chat.calls import CallPiece, ToolCall
from pintpot.chat.markers import Marker, MarkerMatch, TextBuffer
from pintpot.chat.tools import Tool

if TYPE_CHECKING:
    from pintpot.chat.grammar.precheck import Trials
    from pintpot.chat.grammar.rules import CallGrammar


class Step(NamedTuple):
    """What a reader made of the text that it took."""

    text: str
    pieces: tuple[CallPiece, ...] = ()
    # "wrapped": the call is whole, and its wrapper is still open. "broken": it was no call.
    state: Literal["open", "wrapped", "closed", "broken"] = "open"


class CallReader(Protocol):
    def read(self, buffer: TextBuffer) -> Step:
        """Take all that can be understood so far. The first time, a marker starts the buffer."""


class CallSyntax(Protocol):
    """One way to write calls, for one request's tools."""

    @property
    def openers(self) -> tuple[Marker, ...]: ...

    @property
    def continuers(self) -> tuple[Marker, ...]:
        """These start another call in a wrapper that is still open."""

    @property
    def closers(self) -> tuple[Marker, ...]:
        """These end the wrapper."""

    def counts(self, found: MarkerMatch) -> bool:
        """Whether this opener starts a call."""

    def reader(self, found: MarkerMatch, index: int, breaks: tuple[str, ...] | None) -> CallReader:
        """`breaks` is None unless the call may be only a draft or an example.

        Then any of those texts shows that it was left unfinished.
        """


@dataclass(frozen=True)
class ChatFormat:
    name: str
    sign: str  # a template that holds this text is of this format
    call_tags: tuple[str, ...]  # what opens a call, as the model may write it
    # Given the tools, and whether a grammar holds the answer. The format's own comes first, and
    # then those that models slip into.
    syntaxes: tuple[Callable[[Mapping[str, Tool], bool], CallSyntax], ...]
    grammar: Callable[["Trials"], "CallGrammar"]
    write_calls: Callable[[str, Sequence[ToolCall]], str]  # a turn, from its text and its calls
    always_enforced: bool = False  # one slip would lose a call, so a grammar holds every one
    tools_prompt: str = ""  # for a template that shows no tools; {tools} stands for them
    vllm_parsers: tuple[str, str] = ("", "")  # of reasoning, and of calls
    think_open: str = "<think>"
    think_close: str = "</think>"
    call_close: str = "</tool_call>"
    result_open: str = "<tool_response>"
    result_close: str = "</tool_response>"

    @property
    def parsed_tags(self) -> tuple[str, ...]:
        """The parser must see these, even if the vocabulary has them as control tokens."""
        return self.think_open, self.think_close, *self.call_tags, self.call_close

    @property
    def end_of_reasoning(self) -> str:
        return f"\n{self.think_close}\n\n"
