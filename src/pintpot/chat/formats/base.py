"""The contract of a chat format: its tags, its call syntax, and the grammar of its calls."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from pintpot.chat.calls import CallPiece, ToolCall
from pintpot.chat.grammar.rules import CallGrammar
from pintpot.chat.grammar.validator import GrammarValidator
from pintpot.chat.matching import TagMatch, TagPattern, TextBuffer
from pintpot.chat.tools import Tool

# Around reasoning that is left in the content, whatever the model's own tags are.
INLINE_OPEN, INLINE_CLOSE = "<think>", "</think>"


class ReadResult(NamedTuple):
    """The text that a reader consumed, and the pieces of the call that it found there."""

    text: str
    pieces: tuple[CallPiece, ...] = ()
    # "wrapped": the call is whole, and its wrapper is still open. "broken": it was no call.
    state: Literal["open", "wrapped", "closed", "broken"] = "open"


class CallReader(Protocol):
    def read(self, buffer: TextBuffer) -> ReadResult:
        """Take all that can be understood so far. The first time, an opener starts the buffer."""


class CallSyntax(Protocol):
    """One way to write calls, for one request's tools."""

    @property
    def openers(self) -> tuple[TagPattern, ...]: ...

    @property
    def continuers(self) -> tuple[TagPattern, ...]:
        """These start another call in a wrapper that is still open."""

    @property
    def closers(self) -> tuple[TagPattern, ...]:
        """These end the wrapper."""

    def accepts(self, found: TagMatch) -> bool:
        """Whether this opener starts a call."""

    def reader(self, found: TagMatch, index: int, breaks: tuple[str, ...] | None) -> CallReader:
        """`breaks` is None unless the call may be only tentative, or an example.

        Then any of those texts shows that it was left unfinished.
        """


class HeaderFilter(Protocol):
    def feed(self, text: str, final: bool) -> str:
        """The answer's text, without the headers of its messages."""


class Turn(NamedTuple):
    """One message of the history, already escaped."""

    role: str  # user, assistant or tool
    text: str
    reasoning: str | None  # None leaves it out
    calls: Sequence[ToolCall]
    tool: str  # whose result it is


@dataclass(frozen=True)
class OwnTurns:
    """For a model whose template rewrites its output, so that every call would miss the cache.

    The template then writes only the system prompt and the tools.
    """

    # The history, and then the start of the answer, given whether thinking is on.
    write: Callable[[Sequence[Turn], bool], Iterable[str]]
    start: str  # the tags around a turn
    end: str
    template: str  # for a file that has none, as Ollama's do not
    thinks: bool  # unless it is told
    has_own_system_turn: bool = False  # before the one with the system prompt and the tools


@dataclass(frozen=True)
class ChatFormat:
    name: str
    signature: str  # a template that holds this text is of this format
    call_tags: tuple[str, ...]  # what opens a call, as the model may write it
    # Each takes the tools, and whether a grammar is in force. The format's own is first, and
    # then those that models slip into.
    syntaxes: tuple[Callable[[Mapping[str, Tool], bool], CallSyntax], ...]
    grammar: Callable[[GrammarValidator], CallGrammar]
    write_calls: Callable[[str, Sequence[ToolCall]], str]  # a turn, from its text and its calls
    always_enforced: bool = False  # one mistake would lose a call, so a grammar constrains all
    tools_prompt: str = ""  # for a template that shows no tools; {tools} stands for them
    vllm_parsers: tuple[str, str] = ("", "")  # of reasoning, and of calls
    think_open: str = "<think>"
    think_close: str = "</think>"
    call_close: str = "</tool_call>"
    result_open: str = "<tool_response>"
    result_close: str = "</tool_response>"
    is_padded: bool = True  # line breaks beside its tags belong to the format, and not the text
    gap: str = "\n\n"  # between the reasoning's closing tag and the answer
    text_open: str = ""  # the header of an answer that is text
    headers: Callable[[bool], HeaderFilter] | None = None  # takes whether that one has come
    efforts: tuple[str, ...] = ()  # the model's levels, if its template would take any
    # These two apply only to a vocabulary that has all of `own_tags`. Those are shown to the
    # parser, and never end the answer.
    own_tags: tuple[str, ...] = ()
    stop_tags: tuple[str, ...] = ()
    turns: OwnTurns | None = None

    def is_native_to(self, tokens: Container[str]) -> bool:
        return bool(self.own_tags) and all(tag in tokens for tag in self.own_tags)

    def can_think(self, template: str) -> bool:
        return self.think_open.strip() in template

    @property
    def parsed_tags(self) -> tuple[str, ...]:
        """The parser must see these, even if the vocabulary has them as control tokens."""
        usual = self.think_open, self.think_close, *self.call_tags, self.call_close
        return () if self.own_tags else usual

    @property
    def end_of_reasoning(self) -> str:
        return "\n" * self.is_padded + self.think_close + self.gap
